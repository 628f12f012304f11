# shellcheck shell=bash
# The rest of the recipe for `Image::OWN_GUEST`.
initrd() { (cd "$1" && find . | busybox cpio -o -H newc -R 0:0); }

umoci raw unpack --rootless --image layout:latest root
mkdir -p root/{dev,proc,sys,mnt}
install init root/init
/sbin/mkfs.ext4 -q -O ^has_journal -d root layout/root.ext4 12M
initrd root >layout/initrd

apt-get download "$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/.*Depends: //p')"
dpkg-deb --extract linux-image-*.deb package
cp package/boot/vmlinuz-* layout/vmlinuz
echo '#!/bin/sh' >root/init
for module in virtio_ring virtio virtio_mmio virtio_blk failover net_failover virtio_net; do
  find package -name "$module.ko*" -exec cp {} root/ \; -printf 'insmod /%f\n' >>root/init
done
echo 'mount -t devtmpfs dev /dev; mount -t ext4 /dev/vda /mnt; exec switch_root /mnt /init' >>root/init
initrd root >layout/modules
