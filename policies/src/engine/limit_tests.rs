use super::tests::Trial;
use super::*;
use loopwarden_model::{Branch, BranchRole, Health, ProcessId, Resources, State};

const MIB: u64 = 1 << 20;

fn process(pid: i32) -> ProcessId {
    ProcessId { pid, start: 1 }
}

fn started(sets: &[&str]) -> Trial {
    Trial::new(Mode::Enforce, sets)
}

/// The memory of pid 1, the agent, and then of its tools, in MiB. Each began with the run.
fn reading(second: u64, sizes: &[u64]) -> Observation {
    let branch = |(pid, size): (i32, &u64)| Branch {
        process: process(pid),
        command: pid.to_string(),
        role: if pid == 1 { BranchRole::Agent } else { BranchRole::Tool },
        age: Duration::from_secs(second),
        memory: size * MIB,
        processes: 1,
        copies: 1,
        written: 0,
        file: None,
        terminal: None,
    };
    let (memory, branches) = (sizes.iter().sum::<u64>() * MIB, (1..).zip(sizes).map(branch).collect());
    Observation::ResourcesMeasured(Resources { memory, processes: 1, memory_capacity: Some(1000 * MIB), branches })
}

/// Pid 1 stands for the run.
fn ended(trial: Trial) -> Vec<i32> {
    let pid = |(_, action)| if let Action::StopTool { process, .. } = action { process.pid } else { 1 };
    trial.stops().into_iter().map(pid).collect()
}

#[test]
fn the_smallest_cure_is_tried_and_a_spared_tool_condemns_nobody_else() {
    // The readings never change, as when the tool that was told to end is spared.
    for (sizes, expected) in
        [(&[300, 5, 300][..], &[3][..]), (&[600, 5], &[1]), (&[550, 900], &[2, 1]), (&[300, 100], &[])]
    {
        let mut trial = started(&["limits.memory=50%"]);
        for second in 1..60 {
            trial.at(second, reading(second, sizes));
        }
        assert_eq!(ended(trial), expected, "{sizes:?}");
    }
}

#[test]
fn slow_growth_is_no_slope() {
    for (each_second, expected) in [(1, &[][..]), (3, &[2])] {
        let mut trial = started(&["limits.memory_growth=100MiB"]);
        for second in (10..600).step_by(10) {
            trial.at(second, reading(second, &[10, each_second * second]));
        }
        assert_eq!(ended(trial), expected);
    }
}

#[test]
fn only_failures_in_a_row_count_and_unknown_counts_neither_way() {
    for (results, stopped_at) in [("FF.FF.FF", None), ("????????", None), ("F?F?F", Some(5))] {
        let mut trial = started(&["health=[{command='check'}]"]);
        for (second, letter) in (1..).zip(results.chars()) {
            let result = match letter {
                'F' => Health::Unhealthy,
                '?' => Health::Unknown,
                _ => Health::Healthy,
            };
            trial.at(second, Observation::HealthChecked { check: 0, result, reason: String::new() });
        }
        assert_eq!(trial.stops().first().map(|(second, _)| *second), stopped_at, "{results}");
    }
}

#[test]
fn time_in_the_queue_is_not_the_runs() {
    let mut trial = Trial::queued(Mode::Enforce, &["run.deadline=1m"]);
    assert_eq!(
        trial.at(0, Observation::RunQueued { reason: String::new(), process: process(9) }).state(),
        State::Queued
    );
    trial.at(500, Observation::AttemptStarted { process: process(1), guard: 0, keeper: 0 }).wait_until(600);
    assert!(matches!(trial.stops()[..], [(560, Action::StopRun { .. })]));
}

#[test]
fn a_pause_does_not_age_a_tool() {
    let mut trial = started(&["limits.tool_age=1m"]);
    trial
        .at(10, reading(10, &[1, 1]))
        .at(20, Observation::RunPaused { reason: String::new() })
        .at(500, Observation::RunResumed);
    for second in (510..600).step_by(10) {
        trial.at(second, reading(second, &[1, 1]));
    }
    assert!(matches!(trial.stops()[..], [(540, Action::StopTool { .. })]));
}
