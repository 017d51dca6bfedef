//! Settings of the GNU C library, made before any thread starts.
#![allow(unsafe_code)]

use nix::libc;

/// An arena for each thread would cost every run its own pages, and a keeper's threads seldom allocate at once.
pub fn use_one_arena() {
    // SAFETY: it takes two numbers, and no other thread is allocating.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// A static program that loads the host's NSS modules gets a second C library with them, and may crash.
/// These two services are part of the library itself since glibc 2.34.
#[cfg(target_feature = "crt-static")]
pub fn use_built_in_name_services() {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const libc::c_char, services: *const libc::c_char) -> libc::c_int;
    }
    for (database, services) in [(c"passwd", c"files"), (c"group", c"files"), (c"hosts", c"files dns")] {
        // SAFETY: both strings end in a zero and last for ever, and no lookup is under way.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
