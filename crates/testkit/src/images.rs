//! Images made from Debian's packages, once, and cached outside the checkout.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use fs_err as fs;

use crate::stage;

/// Starts every recipe.
const PRELUDE: &str = include_str!("../images/prelude.sh");

/// The part of a recipe that adds a layer with one of our example programs.
macro_rules! program {
    ($name:literal) => {
        concat!(
            "mkdir root; rustc --edition 2024 -O -C strip=symbols -C target-feature=+crt-static -o root/",
            $name,
            " - <<'SOURCE'\n",
            include_str!(concat!("../examples/", $name, ".rs")),
            "SOURCE\nfolder_layer root\n",
        )
    };
}

#[derive(Clone, Copy, Debug, Hash)]
pub struct Image {
    pub name: &'static str,
    /// Bash that calls the functions of `images/prelude.sh`. Changing it makes the image anew.
    pub recipe: &'static str,
}

impl Image {
    /// Static busybox with all its commands in /bin, and the users `root`, `app` and `nobody`.
    pub const BUSYBOX: Self =
        Self { name: "busybox", recipe: "busybox_layer; configure --config.cmd sh" };

    /// Only /echo, a static program, which is also the entrypoint.
    pub const SCRATCH: Self = Self {
        name: "scratch-echo",
        recipe: "install -D /bin/busybox root/echo; folder_layer root; configure --config.entrypoint /echo",
    };

    /// Debian 12 with Python 3, from the Debian mirror.
    pub const PYTHON: Self = Self {
        name: "debian-python",
        recipe: "debian_tar python3 | tar_layer; configure --config.cmd python3",
    };

    /// Only /checksummer, which `examples/checksummer.rs` describes.
    pub const CHECKSUMMER: Self = Self {
        name: "checksummer",
        recipe: concat!(program!("checksummer"), "configure --config.cmd /checksummer"),
    };

    /// Busybox and /scribbler, which `examples/scribbler.rs` describes.
    pub const SCRIBBLER: Self =
        Self { name: "scribbler", recipe: concat!(program!("scribbler"), "busybox_layer") };

    /// Busybox and /peer, which `examples/peer.rs` describes.
    pub const PEER: Self =
        Self { name: "peer", recipe: concat!(program!("peer"), "busybox_layer") };

    /// Debian 12 with network programs, and `musl-hosts NAME`, which prints what musl resolves it to.
    /// It runs nginx, and exposes ports 80 and 53/udp.
    pub const NETWORK: Self = Self {
        name: "debian-network",
        recipe: concat!(
            "debian_tar apt,curl,iperf3,iproute2,iputils-ping,nginx-light,socat | tar_layer
            mkdir -p root/usr/local/bin
            musl-gcc -static -Wall -Werror -o root/usr/local/bin/musl-hosts -x c - <<'SOURCE'\n",
            include_str!("../images/musl-hosts.c"),
            "SOURCE\nfolder_layer root
            configure --config.exposedports 80/tcp --config.exposedports 53/udp \
                --config.cmd nginx --config.cmd -g --config.cmd 'daemon off;'"
        ),
    };

    /// Debian 12 with git, make and a C compiler, and PostgreSQL with its programs on the PATH. Its
    /// volume is /data, which belongs to `postgres`.
    pub const WORKSHOP: Self = Self {
        name: "debian-workshop",
        recipe: "debian_tar git,libc6-dev,make,postgresql-15,tcc | tee debian.tar | tar_layer
            owner=$(tar --extract --to-stdout --file debian.tar ./etc/passwd | grep ^postgres: | cut -d: -f3)
            mkdir data
            tar --create --owner=\"$owner\" --group=0 --numeric-owner --mode=700 data | tar_layer
            configure --config.volume /data --config.env PGDATA=/data \\
                --config.env PATH=/usr/lib/postgresql/15/bin:/usr/sbin:/usr/bin",
    };

    /// Debian 12 with Flask and psycopg2. It runs PostgreSQL, as the usual image of that does.
    pub const FLASK: Self = Self {
        name: "debian-flask",
        recipe: concat!(
            "debian_tar postgresql-15,python3-flask,python3-psycopg2 | tar_layer
            install -D /dev/stdin root/usr/local/bin/start-postgres <<'SOURCE'\n",
            include_str!("../images/start-postgres"),
            "SOURCE\nfolder_layer root
            configure --config.env PGDATA=/var/lib/postgresql/data --config.user postgres \
                --config.env PATH=/usr/lib/postgresql/15/bin:/usr/local/bin:/usr/bin \
                --config.cmd start-postgres --config.stopsignal SIGINT"
        ),
    };

    /// Debian 12 with Node.js, Go and GCC.
    pub const LANGUAGES: Self = Self {
        name: "debian-languages",
        recipe: "debian_tar gcc,golang-go,libc6-dev,nodejs | tar_layer",
    };

    /// Debian 12 with Python, Node.js, git and busybox.
    pub const SANDBOX: Self = Self {
        name: "debian-sandbox",
        recipe: "debian_tar busybox-static,git,nodejs,python3 | tar_layer",
    };

    /// For guests without an agent. Beside the layout are `root.ext4` and `initrd`, with busybox, /peer and
    /// `images/console-init` as /init, and Debian's cloud kernel as `vmlinuz`, with the `modules` initrd that finds that root.
    pub const OWN_GUEST: Self = Self {
        name: "own-guest",
        recipe: concat!(
            program!("peer"),
            "busybox_layer; cat >init <<'SOURCE'\n",
            include_str!("../images/console-init"),
            "SOURCE\n",
            include_str!("../images/own-guest.sh")
        ),
    };

    /// The image's OCI layout, for any user to read. Its one manifest is tagged `latest`.
    pub fn layout(self) -> PathBuf {
        static COPYING: Mutex<()> = Mutex::new(());
        let (cached, images) = (self.cached().unwrap(), stage::folder().join("images"));
        let copy = images.join(cached.file_name().unwrap());
        let _alone = COPYING.lock().unwrap_or_else(PoisonError::into_inner);
        if !copy.exists() {
            stage::publish(&cached, &images);
        }
        copy
    }

    /// The layout in the cache, which only the current user can read.
    pub fn cached(self) -> Result<PathBuf> {
        let mut key = DefaultHasher::new();
        (self, PRELUDE).hash(&mut key);
        let cache = firesteel_host::cache()?.join("test-images");
        let layout = cache.join(format!("{}-{:016x}", self.name, key.finish()));
        if layout.exists() {
            return Ok(layout);
        }
        fs::create_dir_all(&cache)?;
        let lock = fs::File::create(cache.join(format!("{}.lock", self.name)))?;
        lock.file().lock()?;
        if !layout.exists() {
            eprintln!("Making the image {}", self.name);
            let work = tempfile::tempdir_in(&cache)?;
            let mut bash = Command::new("timeout");
            bash.args(["30m", "bash", "-c", &format!("{PRELUDE}\n{}", self.recipe)]);
            let made = bash.current_dir(&work).stdin(Stdio::null()).output();
            let made = made.context("cannot run bash")?;
            let complaint = String::from_utf8_lossy(&made.stderr);
            ensure!(made.status.success(), "cannot make the image {}:\n{complaint}", self.name);
            fs::rename(work.path().join("layout"), &layout)?;
        }
        Ok(layout)
    }
}
