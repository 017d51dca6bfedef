//! The settings of the property tests. `PROPTEST_RNG_SEED` and `PROPTEST_CASES` choose others.

use proptest::test_runner::{Config, RngSeed};

pub fn config() -> Config {
    let asked = Config::default();
    let rng_seed = if asked.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { asked.rng_seed };
    Config { rng_seed, failure_persistence: None, ..asked }
}
