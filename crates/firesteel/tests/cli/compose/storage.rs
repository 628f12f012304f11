//! A stack's volumes and folders.

use crate::workplace::Workplace;

#[test]
fn a_volume_outlives_down_until_it_is_asked_to_go() {
    let file = "services:
          a: {<<: *idle, volumes: ['data:/data', 'theirs:/theirs', './made:/made']}
        volumes: {data: null, theirs: {external: true, name: '${N}theirs'}}";
    let script = "fs volume create ${N}theirs; up; inside a 'echo kept | tee /data/file >/made/file'; cat made/file
        c down 2>log; up; inside a 'cat /data/file'; c down -v 2>log; own volume";
    assert_eq!(Workplace::new().stack(file, script), "kept\nkept\ntheirs\n");
}

#[test]
fn several_services_see_one_volume_alike() {
    let file = "services:
          reader: {<<: *idle, volumes: ['both:/empty:ro']}
          writer: {<<: *idle, volumes: ['both:/etc/shared'], scale: 2, image: '${N}it', user: app}
        volumes: {both: null}";
    let script = r#"printf 'FROM busybox\nRUN mkdir /etc/shared; echo seeded >/etc/shared/seed; chown app /etc/shared' >Dockerfile
        fs build -q -t ${N}it .; up; states; writer() { c exec --index $1 writer sh -ec "cd /etc/shared; $2" </dev/null; }
        writer 1 'echo written >count'; work='for i in $(seq 20); do echo $i >>lines; done'
        writer 1 "$work" & writer 2 "$work"; wait $!
        inside reader 'cd /empty; cat seed count; wc -l <lines; stat -c %u lines; mount -o remount,rw /empty; ! touch new 2>/dev/null'
        writer 1 'cp /bin/busybox echo; mkdir d; mv echo d'; writer 2 'd/echo ran'
        c restart 2>log; c stop 2>log; c start reader 2>log; inside reader 'cat /empty/count'
        up; grep -c removed log || true; c down 2>log; once -v ${N}s_both:/v 'cat /v/count'"#;
    let expected = "reader=running writer=running writer=running\nseeded\nwritten\n40\n1000\nran\nwritten\n0\nwritten\n";
    assert_eq!(Workplace::new().stack(file, script), expected);
}

#[test]
fn locks_hold_between_vms_so_that_sqlite_takes_two_writers() {
    let place = Workplace::new();
    place.firesteel.load(firesteel_testkit::Image::PYTHON);
    let file = r#"services:
          writer: {image: debian-python, command: python3 /count.py, scale: 2, cpus: 1, configs: [count.py], volumes: ['data:/data']}
        volumes: {data: null}
        configs:
          count.py:
            content: |
              import fcntl, os, sqlite3
              db = sqlite3.connect("/data/db", timeout=600, isolation_level=None)
              db.execute("create table if not exists t (n)")
              for _ in range(15):
                  db.execute("insert into t select count(*) from t")
                  with open("/data/counts", "a+") as file:
                      fcntl.flock(file, fcntl.LOCK_EX)
                      size = os.fstat(file.fileno()).st_size
                      file.write(f"{size}\n")
              counts = open("/data/counts").readlines()
              assert len(set(counts)) == len(counts), counts
              print(*db.execute("select count(*) - count(distinct n) from t").fetchone(), *db.execute("pragma integrity_check").fetchone())"#;
    assert_eq!(
        place.stack(file, "c up 2>log | sort; firesteel ps | grep -c $N || true"),
        "writer-1 | 0 ok\nwriter-2 | 0 ok\n0\n"
    );
}

#[test]
fn a_volume_that_gains_a_second_user_keeps_its_content() {
    let file = "services:
          a: {<<: *idle, volumes: ['data:/data']}
          b: {<<: *idle, volumes: ['data:/data'], profiles: [late]}
        volumes: {data: null}";
    let script = "up; inside a 'echo first >/data/file'; up b; inside b 'echo second >>/data/file'; inside a 'cat /data/file'";
    assert_eq!(Workplace::new().stack(file, script), "first\nsecond\n");
}
