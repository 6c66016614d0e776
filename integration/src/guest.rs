//! Runs a scenario on Debian's own kernel, under QEMU.
//!
//! The guest sees this machine's files, and runs the same scenario again with a lab of its own. Only etcd and the
//! API server stay outside, where they are fast. The two labs' management links are joined by the guest's one NIC.

use std::env;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::isolation::INSIDE;
use crate::network::switch;
use crate::{LAB_DIRECTORY, Lab, LabBuilder, extip_binary, run};

/// Set in the guest.
const GUEST: &str = "LAB_GUEST";
const CREDENTIALS: [&str; 3] = ["ca.crt", "admin.kubeconfig", "extip.kubeconfig"];
const PASSED: &str = "the scenario passed in the guest";

impl LabBuilder {
    /// Takes the place of `start`, as the whole body of a scenario that `scripts/kernels` runs.
    pub fn run_on_stock_kernel(self, scenario: impl FnOnce(&Lab)) {
        if !is_guest() {
            return boot(&Lab::with_nodes(0));
        }
        // The host's lab directory is about to be hidden by the guest's own.
        let read = |name| fs::read_to_string(Path::new(LAB_DIRECTORY).join(name)).expect(name);
        scenario(&CREDENTIALS.into_iter().fold(self, |lab, name| lab.file(name, &read(name))).start());
        println!("{PASSED}");
    }
}

pub(crate) fn is_guest() -> bool {
    env::var_os(GUEST).is_some()
}

/// Plugs the guest's NIC into its management link, and leaves the API server's address to the host.
pub(crate) fn join_host() {
    let here = nix::unistd::gettid().to_string();
    run(Command::new("nsenter").args(["--net=/proc/1/ns/net", "ip", "link", "set", "eth0", "netns", &here]), "");
    switch(
        "address flush dev management\n\
         link set management address 02:00:00:00:01:02\n\
         address add 192.0.2.2/24 dev management\n\
         link set eth0 master management up",
    );
}

fn boot(lab: &Lab) {
    let kernel = PathBuf::from(env::var_os("LAB_KERNEL").expect("LAB_KERNEL, which scripts/kernels sets"));
    let job = lab.path("guest.sh");
    fs::write(&job, job_script(&kernel)).expect("the guest's script");
    switch("tuntap add guest mode tap\nlink set guest master management up");

    let mut qemu = Command::new("qemu-system-x86_64");
    qemu.args("-accel tcg -smp 1 -m 2048 -nodefaults -display none -serial stdio -no-reboot".split(' '));
    qemu.arg("-kernel").arg(kernel.join("vmlinuz")).arg("-initrd").arg(kernel.join("initrd"));
    qemu.args(["-append", &format!("console=ttyS0 quiet panic=-1 mitigations=off job={}", job.display())]);
    qemu.args(["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"]);
    qemu.args(["-netdev", "tap,id=management,ifname=guest,script=no,downscript=no"]);
    qemu.args(["-device", "virtio-net-pci,netdev=management,romfile=", "-device", "virtio-rng-pci"]);
    let mut qemu = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().expect("QEMU");

    let mut passed = false;
    for line in BufReader::new(qemu.stdout.take().expect("a pipe")).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        println!("{}", line.trim_end());
        passed |= line.contains(PASSED);
    }
    let status = qemu.wait().expect("QEMU's status");
    assert!(passed, "the scenario failed in the guest, whose console is above (QEMU: {status})");
}

/// Runs this program as it was run here, and then switches the guest off.
fn job_script(kernel: &Path) -> String {
    let quote = |word: &str| format!("'{}'", word.replace('\'', r"'\''"));
    let command: Vec<_> = env::args().map(|word| quote(&word)).collect();
    format!(
        "export {GUEST}=1 {INSIDE}={binary} PATH={path}\n\
         mkdir -p /lib/modules\n\
         mount --bind {kernel}/lib/modules /lib/modules\n\
         uname -sr\n\
         {command}\n\
         stty sane # Waits until the console has sent everything.\n\
         exec {kernel}/bin/busybox poweroff -f\n",
        binary = quote(&extip_binary().to_string_lossy()),
        path = quote(&env::var("PATH").expect("a PATH")),
        kernel = quote(&kernel.to_string_lossy()),
        command = command.join(" "),
    )
}
