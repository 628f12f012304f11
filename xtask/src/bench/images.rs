//! The images that rows run.

use firesteel_testkit::Image;

#[derive(Clone, Copy)]
pub struct Subject {
    pub image: Image,
    /// About the size of its files.
    pub mib: u64,
}

pub const BUSYBOX: Subject = Subject { image: Image::BUSYBOX, mib: 4 };

pub const SCRIBBLER: Subject = Subject { image: Image::SCRIBBLER, mib: 4 };

pub const PEER: Subject = Subject { image: Image::PEER, mib: 4 };

pub const ONE_GIB: Subject = Subject {
    image: Image { name: "1gib", recipe: "busybox_layer; filler_layers 1" },
    mib: 1 << 10,
};

pub const FIVE_GIB: Subject = Subject {
    image: Image { name: "5gib", recipe: "busybox_layer; filler_layers 5" },
    mib: 5 << 10,
};

/// Debian with compilers and Python, in three layers.
pub const TOOLCHAIN: Subject = Subject {
    image: Image {
        name: "500mb",
        recipe: "debian_tar g++,git,make,python3 >all.tar
            mmtarfilter --path-exclude '/usr/share/*' --path-exclude '/usr/lib/gcc/*' <all.tar | tar_layer
            mmtarfilter --path-exclude '*' --path-include '/usr/share/*' <all.tar | tar_layer
            mmtarfilter --path-exclude '*' --path-include '/usr/lib/gcc/*' <all.tar | tar_layer",
    },
    mib: 480,
};

/// Busybox under the distribution's git, bash and GNU tar.
pub const GIT: Subject = Subject {
    image: Image {
        name: "git",
        recipe: "busybox_layer; mkdir root; set -- /usr/bin/git /bin/bash /bin/tar
            ldd \"$@\" | grep -oP '\\s\\K/\\S+' | sort -u | xargs cp -L --parents -t root
            install -D -t root/usr/bin \"$@\"; folder_layer root",
    },
    mib: 12,
};
