#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    firesteel_share::hostile::requests(bytes, tempfile::tempdir_in("/dev/shm").unwrap().path());
});
