//! The command line, with `--host`.

use super::{Server, eventually};
use crate::workplace::Workplace;

#[test]
fn commands_work_through_a_server() {
    let server = Server::start("");
    let script = r#"seq 300000 >big; once -i cat <big | cmp - big; once 'exit 3' || echo code $?
        mkdir -p code app/skipped; echo mounted >code/file
        idle a --code-disk code:/code -v data:/data; within a 'cat /code/file; echo stored >/data/file'
        fs cp big ${N}a:/; firesteel cp ${N}a:/big back; cmp big back
        fs snapshot create ${N}a saved; fs fork --name ${N}b ${N}a; fs restore --name ${N}c saved; within c 'cat /data/file'
        fs update -m 300m ${N}b; fs sleep ${N}b; fs stop -t 0 ${N}a; fs cp code ${N}a:/tmp; fs start ${N}a; firesteel ps -q | wc -l
        printf 'FROM busybox\nCOPY . /app\nRUN ls /app >/seen\nCMD cat /seen' >app/Dockerfile; echo skipped >app/.dockerignore
        fs build -t app app; firesteel run --rm app; fs tag app team/app:1; fs save -o app.tar team/app:1; fs rmi app team/app:1
        firesteel load -i app.tar; firesteel images | grep -c team/app; fs rmi team/app:1
        fs template create t --dockerfile app/Dockerfile; firesteel exec $(firesteel template run t) cat /seen
        not test -e afar/state -o -e afar/images"#;
    let expected =
        "code 3\nmounted\nstored\n3\nDockerfile\nLoaded image: team/app:1\n1\nDockerfile\n";
    assert_eq!(server.place.ok(&server.afar(script)), expected);
    server.place.fails(&server.afar("FIRESTEEL_TOKEN=wrong firesteel ps"), "token is unknown");
    server.place.fails(&server.afar("firesteel push app"), "server's own machine");
    server
        .place
        .fails(&server.afar("echo 'FROM busybox\nRUN echo why; false' | firesteel build -"), "why");

    let before = server.descriptors();
    server.place.ok(&server.afar("timeout -s KILL 5 firesteel logs -f ${N}a & timeout -s KILL 5 firesteel exec ${N}a sleep 3600 & wait"));
    eventually(|| server.descriptors() <= before);
}

#[test]
fn tls_is_built_in_and_a_strangers_certificate_is_refused() {
    let place = Workplace::new();
    place.ok("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=a \\
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE
        printf 'tls_cert = \"cert\"\ntls-key = \"key\"\n' >config");
    let server = Server::in_place(place, "--config config");
    assert!(server.api.url.starts_with("https://"));
    let script = "curl -fsS --cacert cert $FIRESTEEL_HOST/healthz | grep -c version; seq 100000 | SSL_CERT_FILE=cert once -i 'tail -1'";
    assert_eq!(server.place.ok(&server.afar(script)), "1\n100000\n");
    server.place.fails(&server.afar("firesteel ps"), "certificate");
}
