//! A host: a network namespace with the agent and real Felix, and a service manager that restarts Felix.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    path::PathBuf,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use serval_tests::{
    installed::stage::Host,
    network::{self, Machine, felix_command},
    process::{Process, eventually, run},
    tools,
};
use tempfile::TempDir;

use crate::site::{PORTS, RESCUE};

/// On the host's loopback.
pub const HEALTH: &str = "127.0.0.1:5474";

pub struct Metal {
    pub felix: Option<Process>,
    pub felix_starts: usize,
    pub netfilter: Option<Process>,
    /// Whether Felix is started as its unit does it, or with felix.env alone.
    pub has_units: bool,
    /// Another release's agent.
    pub program: Option<PathBuf>,
    /// The agent's `--health-listen`.
    pub health: &'static str,
    pub version: &'static str,
    /// Shell commands that shape the files that each of the host's programs sees.
    pub mounts: String,
    pub host: Host,
    pub machine: Arc<Machine>,
    scratch: TempDir,
}

impl Metal {
    pub fn new(version: &'static str) -> Self {
        Self::on(version, machine())
    }

    pub fn on(version: &'static str, machine: Arc<Machine>) -> Self {
        Self {
            felix: None,
            felix_starts: 0,
            netfilter: None,
            has_units: true,
            program: None,
            health: HEALTH,
            version,
            mounts: String::new(),
            host: Host::new(),
            machine,
            scratch: TempDir::new().unwrap(),
        }
    }

    pub fn join(version: &'static str, string: &str) -> Self {
        let metal = Self::new(version);
        metal.run(&["join", string]).unwrap();
        metal
    }

    /// Cuts the power, and comes back with only what was on disk.
    pub fn reboot(&mut self, agent: Process) {
        self.cut_power(agent);
        self.machine = machine();
    }

    pub fn cut_power(&mut self, agent: Process) {
        drop(agent);
        (self.felix, self.netfilter) = (None, None);
        fs::remove_dir_all(self.host.path("run")).unwrap();
        self.machine.unplug();
    }

    /// Makes these programs absent.
    pub fn hide(&mut self, programs: &[&str]) {
        for program in programs {
            self.mounts += &format!("mount --bind /dev/null {}\n", tools::program(program).display());
        }
    }

    fn mounted(&self, inner: &Command) -> Command {
        let mut command = Command::new("unshare");
        let script = format!("{}exec \"$0\" \"$@\"", self.mounts);
        let is_agent = inner.get_program().as_encoded_bytes().ends_with(b"serval-agent");
        let program = self.program.as_deref().filter(|_| is_agent).unwrap_or(inner.get_program().as_ref());
        command.args(["--mount", "sh", "-ec", &script]).arg(program).args(inner.get_args());
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command
    }

    pub fn run(&self, args: &[&str]) -> Result<String, String> {
        self.machine.inside(|| run(&mut self.mounted(&self.host.command(args))))
    }

    /// All that a command prints, and whether it succeeded.
    pub fn report(&self, args: &[&str]) -> (String, bool) {
        let output = self.machine.inside(|| self.mounted(&self.host.command(args)).output().unwrap());
        (String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(), output.status.success())
    }

    pub fn sh(&self, script: &str) -> String {
        self.machine.inside(|| network::sh(script))
    }

    /// The IPv4 rules of both back ends.
    pub fn rules(&self) -> String {
        self.sh("iptables-legacy-save; iptables-nft-save")
    }

    pub fn agent(&self) -> Process {
        let mut command = self.mounted(&self.host.command(&["run", "--health-listen", self.health]));
        let agent = self.machine.inside(|| Process::spawn("serval-agent", &mut command).unwrap());
        // As under systemd, Felix starts only once the agent has written its settings.
        agent.wait_for(|log| (log.contains("listening") || log.contains("legacy mode")).then_some(())).unwrap();
        agent
    }

    /// Starts Felix and what reads the kernel, as their units do, if they are not running.
    pub fn supervise(&mut self) {
        if self.program.is_none() && !self.netfilter.as_mut().is_some_and(Process::is_running) {
            let mut command = self.mounted(&self.host.command(&["netfilter"]));
            self.netfilter = Some(self.machine.inside(|| Process::spawn("serval-netfilter", &mut command).unwrap()));
        }
        if !self.felix.as_mut().is_some_and(Process::is_running) {
            // The unit ignores this command's failure too.
            let kept = self.scratch.path().join("dataplane.env");
            let mut before = self.host.command(&["keep-dataplane", &format!("--dataplane-file={}", kept.display())]);
            self.machine.inside(|| run(&mut self.mounted(before.envs(self.host.felix_env())))).ok();
            let kept = fs::read_to_string(kept).ok().filter(|_| self.has_units).unwrap_or_default();
            let mut felix = felix_command(self.version);
            if self.program.is_none() {
                // Choosing the back end is the agent's job.
                felix.env_remove("FELIX_IPTABLESBACKEND");
            }
            let mut command = self.mounted(felix.envs(self.host.felix_env()));
            command.envs(kept.lines().filter_map(|line| line.split_once('=')));
            self.felix = Some(self.machine.inside(|| Process::spawn("calico-felix", &mut command).unwrap()));
            self.felix_starts += 1;
        }
    }

    /// Waits until `holds`, and starts Felix whenever it is not running.
    #[track_caller]
    pub fn until(&mut self, what: &str, mut holds: impl FnMut(&Self) -> bool) {
        eventually(what, || {
            self.supervise();
            holds(self)
        });
    }

    /// Waits until exactly these of [`PORTS`] are open.
    #[track_caller]
    pub fn wait_for_open(&mut self, open: &[u16]) {
        self.until(&format!("exactly {open:?} are open"), |metal| has_open(&metal.machine, open));
    }

    pub fn reaches(&self, address: SocketAddr) -> bool {
        self.machine.inside(|| TcpStream::connect_timeout(&address, Duration::from_millis(250)).is_ok())
    }
}

/// It has no rule, so its kernel tracks no connection.
pub fn machine() -> Arc<Machine> {
    Arc::new(Machine::bare(0, &[&PORTS[..], &[RESCUE]].concat()))
}

pub fn has_open(machine: &Machine, open: &[u16]) -> bool {
    PORTS.iter().all(|port| machine.is_open(*port) == open.contains(port))
}

/// Tries a port again and again.
pub struct Watch {
    stop: Arc<AtomicBool>,
    probes: JoinHandle<Vec<bool>>,
}

impl Watch {
    pub fn start(machine: &Arc<Machine>, port: u16) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let (machine, stopped) = (machine.clone(), stop.clone());
        let probe = move || {
            thread::sleep(Duration::from_millis(10));
            machine.is_open(port)
        };
        let goes_on = move |count: &usize| *count < 3 || !stopped.load(Relaxed);
        let probes = thread::spawn(move || (0..).take_while(goes_on).map(|_| probe()).collect());
        Self { stop, probes }
    }

    #[track_caller]
    pub fn was_never_open(self) {
        self.stop.store(true, Relaxed);
        let probes = self.probes.join().unwrap();
        assert!(!probes.contains(&true), "a denied port was open: {probes:?}");
    }
}
