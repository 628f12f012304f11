//! For tests that must see the keepers, the VMMs and the state folder themselves.

use std::{env, process, thread};

use firesteel_host::Host;
use firesteel_host::emulated::{Once, SCRATCH, run_once, useful_cpus};
use firesteel_proto::ByteSize;

use crate::Image;

/// Set in the emulated host, where the test program runs again for one test.
const INSIDE: &str = "FIRESTEEL_TEST_INSIDE";
/// An exit code that the test harness never gives, so that running no test cannot pass.
const PASSED: u8 = 42;

/// Runs the body of a test on a machine with KVM: this one, or an emulated host of its own.
/// It must be called on the test's own thread, and can load the busybox image.
pub fn on_kvm_host(body: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        body();
        process::exit(PASSED.into());
    }
    if !Host::detect(&env::temp_dir()).unwrap().emulated() {
        return body();
    }
    Image::BUSYBOX.cached().unwrap();
    let test = thread::current().name().unwrap().to_owned();
    let program = env::current_exe().unwrap().into_os_string().into_string().unwrap();
    let settings = [format!("{INSIDE}=1"), format!("TMPDIR={SCRATCH}")];
    let argv = [
        "timeout",
        "90m",
        "env",
        &settings[0],
        &settings[1],
        &program,
        "--exact",
        &test,
        "--nocapture",
        "--include-ignored",
    ];
    let machine = Once { memory: ByteSize::gib(4), cpus: useful_cpus(), counted: false };
    assert_eq!(run_once(machine, &argv).unwrap(), PASSED, "{test} failed in the emulated host");
}
