use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tempfile::NamedTempFile;

use super::eventually;

/// The built binary, with `home` as its working directory and its home. `LEVEE_UNDER_TEST`
/// names another, to see whether a test finds a fault in an earlier release.
pub fn levee(home: &Path) -> Command {
    let mut command = Command::new(
        std::env::var_os("LEVEE_UNDER_TEST").unwrap_or(env!("CARGO_BIN_EXE_levee").into()),
    );
    command.env_clear().env("HOME", home).current_dir(home);
    command
}

/// For servers that cannot be given port 0. Below the range that the kernel hands out, so nothing
/// else takes it while its server is down.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let candidates = std::iter::repeat_with(|| {
        10_000 + (std::process::id() * 397 + NEXT.fetch_add(1, Relaxed)) % 20_000
    });
    candidates
        .map(|port| port as u16)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

fn signal(name: &str, process: u32) {
    let sent = Command::new("sh")
        .args(["-c", "kill -s \"$0\" \"$1\"", name, &process.to_string()])
        .status();
    assert!(sent.unwrap().success());
}

/// Killed when dropped.
pub struct Process {
    child: Child,
    output: NamedTempFile,
}

impl Process {
    pub fn start(mut command: Command) -> Self {
        let output = NamedTempFile::new().unwrap();
        let log = || std::fs::File::options().append(true).open(output.path()).unwrap();
        let child = command.stdin(Stdio::null()).stdout(log()).stderr(log()).spawn();
        let child = child.unwrap_or_else(|error| {
            panic!("cannot run {:?}: {error}; `make test` installs it", command.get_program())
        });
        Self { child, output }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, name: &str) {
        signal(name, self.id());
    }

    /// The most bytes that it has had resident.
    pub fn peak_memory(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        peak.trim_end_matches("kB").trim().parse::<usize>().unwrap() * 1024
    }

    /// The processor time of the threads whose names start with `name`.
    pub fn processor_ticks(&self, name: &str) -> u64 {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.id())).unwrap();
        let stats = threads
            .filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("stat")).ok());
        let ticks = |stat: String| {
            stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>()
        };
        stats.filter(|stat| stat.contains(&format!("({name}"))).map(ticks).sum()
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.output.path()).unwrap()).into()
    }

    pub async fn says(&self, text: &str) {
        eventually(&format!("the process says {text:?}"), async || {
            let output = self.output();
            assert!(!output.starts_with("error: "), "{output}");
            output.contains(text)
        })
        .await;
    }

    /// A gateway's two addresses, from its log in either format.
    pub async fn addresses(&self) -> (SocketAddr, SocketAddr) {
        self.says("ready").await;
        let output = self.output();
        let words =
            output.lines().find(|line| line.contains("ready")).unwrap().split(['=', ' ', '"']);
        let addresses: Vec<_> = words.filter_map(|word| word.parse().ok()).collect();
        (addresses[0], addresses[1])
    }

    pub async fn exit(&mut self) -> ExitStatus {
        eventually("the process exits", async || self.child.try_wait().unwrap().is_some()).await;
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
