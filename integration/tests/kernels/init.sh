#!/busybox sh
# shellcheck shell=dash
# The guest's first process. It mounts the host's files under a writable layer, and runs the script named by `job=`
# on the kernel's command line.
set -e

/busybox mkdir -p /bin /host /layer /root
/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done

mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t tmpfs layer /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work root /root
mount -t proc proc /root/proc
mount -t sysfs sys /root/sys
mount -t devtmpfs dev /root/dev
exec switch_root /root /bin/sh "${job:?}"
