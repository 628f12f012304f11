//! Where an image goes: archives, disks and registries.

use firesteel_testkit::Registry;

use crate::workplace::Workplace;

const FILE: &str = r#"FROM busybox
    RUN echo $N >/made; rm /bin/vi
    ENV GREETING=hello
    CMD ["sh", "-c", "echo $GREETING from $$ $(cat /made)"]"#;

#[test]
fn skopeo_and_umoci_take_what_is_pushed_and_what_is_written() {
    let (place, registry) = (Workplace::new(), Registry::start_private());
    std::fs::write(place.folder.path().join("ca.crt"), std::fs::read(registry.ca()).unwrap())
        .unwrap();
    let script = format!(
        r#"name={}/team/app:1; export SSL_CERT_FILE=$PWD/ca.crt DOCKER_CONFIG=$PWD; build -o out.tar; fs tag ${{N}}it $name
        not firesteel push $name 2>refusal; grep -c 'firesteel login' refusal
        echo '{password}' | fs login -u {user} --password-stdin ${{name%%/*}} 2>/dev/null
        pushed=$(firesteel push $name); [[ $(firesteel push $name) == $pushed ]]
        for from in docker://$pushed oci-archive:out.tar; do
            rm -rf layout out; skopeo copy -q --insecure-policy --src-creds '{user}:{password}' $from oci:layout:it
            umoci unpack --rootless --image layout:it out; [[ $(<out/rootfs/made) == $N && ! -L out/rootfs/bin/vi ]]
            umoci stat --image layout:it | grep -c 'RUN echo'
        done
        fs rmi $name; fs pull $name; [[ $(firesteel images --json) == *$(<id)* ]]"#,
        registry.host,
        user = Registry::USER,
        password = Registry::PASSWORD,
    );
    assert_eq!(place.with(FILE, &script), "1\n1\n1\n");
}

#[test]
fn a_disk_is_sound_and_boots_in_another_vmm() {
    let (place, kernel) = (Workplace::new(), firesteel_host::kernel::ensure().unwrap());
    std::fs::copy(kernel.path, place.folder.path().join("kernel")).unwrap();
    // On a busy machine, Linux cannot time the TSC against an emulated timer, and would hang.
    let script = "build -o root.ext4; e2fsck -fn root.ext4 >&2
        timeout 170 qemu-system-x86_64 -M microvm -cpu max -m 256 -nodefaults -no-reboot -display none -serial stdio \
            -kernel kernel -append 'console=ttyS0 quiet root=/dev/vda reboot=t panic=-1 tsc_early_khz=2000000 no_timer_check' \
            -drive file=root.ext4,format=raw,if=none,id=root -device virtio-blk-device,drive=root
        e2fsck -fn root.ext4 >&2";
    let console = place.with(FILE, script);
    assert!(console.contains("hello from ") && console.contains(&place.prefix), "{console}");
}
