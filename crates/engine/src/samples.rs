//! One sample of each stored format. Every later release must open them, so none is ever changed.

use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};

use firesteel_image::Store;
use firesteel_layers::Layer;
use firesteel_proto::ByteSize;
use firesteel_proto::mounts::{Content, Format};

use crate::export::{envelope, machine, read_description};
use crate::folder::{Folder, parse};
use crate::mounts::volume::VolumeRecord;
use crate::storage::parcel::{Content as Stored, Parcel};
use crate::storage::stowage::Stowage;
use crate::{Departure, Manifest, NetMode, Network, Record, Status, VmSpec};

fn check_spec(spec: &VmSpec) {
    spec.check().unwrap();
    assert_eq!([&spec.name, &spec.hostname].map(Option::as_deref), [Some("web"), Some("www")]);
    assert_eq!((&*spec.labels["k"], spec.vcpus, spec.max_vcpus), ("v", 2, Some(8)));
    assert_eq!([spec.memory, spec.balloon, spec.disk], [320, 32, 16].map(ByteSize::mib));
    let command = &spec.command;
    assert_eq!((command.argv.join(" "), &*command.env["A"]), ("/hello you".into(), "b"));
    assert_eq!(
        [&command.workdir, &command.user].map(Option::as_deref),
        [Some("/srv"), Some("app")]
    );
    assert_eq!(command.timeout, Some(Duration::from_secs(90)));
}

#[test]
fn a_vm_of_format_1_opens() {
    let record: Record = parse(include_bytes!("../samples/vm-1.json")).unwrap();
    check_spec(&record.spec);
    assert_eq!((record.id.as_str(), record.origin.as_deref()), ("0123456789ab", Some("ready")));
    assert_eq!(record.spec.kernel, Some("/boot/own".into()));
    assert!(matches!(&record.status, Status::Stopped(end) if end.code == 137 && end.timed_out));
    assert!(record.layers.all().map(|name| &**name).eq(["0d.layer", "0e.layer"]));
}

#[test]
fn a_network_of_format_1_opens_and_so_does_a_vm_on_it() {
    let network: Network = parse(include_bytes!("../samples/network-1.json")).unwrap();
    let Record { spec, reach, .. } = parse(include_bytes!("../samples/vm-1-network.json")).unwrap();
    check_spec(&spec);
    assert_eq!((&spec.network.mode, reach.networks[0].1.trunc()), (&NetMode::Tap, network.subnet));
    let rules = spec.network.policy.rules().map(ToString::to_string);
    assert!(rules.eq(["11.0.0.0/8:443", "host:80", ":25"]));
    assert_eq!((reach.ports[0].host, reach.refusals[0].count), (8081, 2));
}

#[test]
fn a_vm_with_mounts_opens_and_finds_the_changes_to_its_code_disk() {
    let record: Record = parse(include_bytes!("../samples/vm-1-mounts.json")).unwrap();
    check_spec(&record.spec);
    let mounts = record.identity().unwrap().mounts;
    let changes = Some("ab".repeat(32) + "-ef3ac9a9");
    assert_eq!(mounts.list[1].content, Content::Disk { bay: 3, format: Format::Erofs, changes });
    assert!(mounts.read_only_root && mounts.list[0].target == "/run");
    assert_eq!(&**record.layers.all().last().unwrap(), "0f.layer");
}

#[test]
fn a_volume_of_format_1_opens_and_so_does_a_vm_with_it() {
    let VolumeRecord { pile, .. } = parse(include_bytes!("../samples/volume-1.json")).unwrap();
    assert_eq!((pile.size, &*pile.files[1]), (ByteSize::mib(32), "0b.layer"));
    let Record { spec, layers, .. } =
        parse(include_bytes!("../samples/vm-1-volumes.json")).unwrap();
    check_spec(&spec);
    assert!(spec.mounts.volumes.iter().map(|volume| volume.writes()).eq([Some("data"), None]));
    assert!(
        spec.mounts.host_paths().eq([("/home/src".as_ref(), false), ("/disk.img".as_ref(), true)])
    );
    assert_eq!(&**layers.all().last().unwrap(), "1a.layer");
}

#[test]
fn a_snapshot_of_format_1_opens() {
    let manifest: Manifest = parse(include_bytes!("../samples/snapshot-1.json")).unwrap();
    check_spec(manifest.spec().unwrap());
    assert_eq!(manifest.created, SystemTime::UNIX_EPOCH + Duration::new(1_700_000_000, 5));
    let memory = manifest.layers.saved_memory().unwrap();
    assert_eq!([memory.shape.memory, memory.size.added], [272, 64].map(ByteSize::mib));
    let names = ["0b.layer", "0c.layer", "0a.machine", "0d.layer"];
    assert!(manifest.layers.all().map(|name| &**name).eq(names));
}

#[test]
fn an_export_of_format_1_opens() {
    let top = tempfile::tempdir().unwrap();
    let (store, folder) =
        (Store::open(top.path().join("images")).unwrap(), Folder::open(top.path()).unwrap());
    let mut input = envelope::Reader::new(&include_bytes!("../samples/export-1.zst")[..]).unwrap();
    let (name, mut manifest) = read_description(&mut input).unwrap();
    let spec = manifest.spec().unwrap().clone();
    check_spec(&spec);
    assert_eq!((&*name, spec.kernel), ("ready", None));
    let image = store.read_image(&spec.image.id, &mut input).unwrap().install().unwrap();
    assert_eq!(image.settings.cmd, ["/hello"]);

    machine::read(&mut input, &folder, &mut manifest.layers, spec.disk).unwrap();
    let memory = manifest.layers.saved_memory().unwrap();
    assert_eq!(std::fs::read(top.path().join(&*memory.machine)).unwrap(), b"state");
    for (names, start, byte) in [(&memory.layers, 4096, b'm'), (&manifest.layers.disk, 8192, b'd')]
    {
        let (layer, mut pages) =
            (Layer::open(folder.read_file(&names[0]).unwrap()).unwrap(), [0; 8192]);
        layer.file().read_exact_at(&mut pages, Layer::position(start)).unwrap();
        assert!(layer.owned().iter().eq([&(start..start + 8192)]) && pages == [byte; 8192]);
    }
}

#[test]
fn manifests_of_format_1_in_a_store_open() {
    let lines = include_str!("../samples/manifests-1.jsonl").lines();
    let parcels = Vec::from_iter(lines.map(|line| Parcel::parse("sample", line).unwrap()));
    let [Stored::Snapshot(manifest), Stored::Volume(size), Stored::Vm { record, secrets, lease }] =
        [0, 1, 2].map(|at| &parcels[at].content)
    else {
        panic!("they have changed their kinds");
    };
    [manifest.spec().unwrap(), &record.spec].into_iter().for_each(check_spec);
    assert_eq!((*size, &*secrets.values["KEY"]), (ByteSize::mib(16), "hidden"));
    assert_eq!(lease.unwrap().period, Duration::from_secs(30));

    let own =
        |stage| parse::<Stowage>(format!(r#"{{"format":1,"key":"4","stage":{stage}}}"#).as_bytes());
    let stages = [r#""held""#, r#"{"released":"0"}"#, r#"{"released":"111111111111111111111111"}"#];
    assert_eq!(stages.map(|it| own(it).unwrap().may_take(&parcels[2])), [false, false, true]);
}

#[test]
fn a_departure_of_format_1_opens() {
    let text = br#"{"format":1,"url":"https://b","token":"t","ticket":{"host":"1","number":"2"},"runs":true}"#;
    let Departure { url, token, runs, .. } = parse(text).unwrap();
    assert_eq!((&*url, token.as_deref(), runs), ("https://b", Some("t"), true));
}
