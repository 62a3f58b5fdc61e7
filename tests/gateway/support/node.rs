use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use levee::app::Node;
use levee::config::Sources;
use serde_json::Value;
use tempfile::TempDir;

use super::{Got, Origin, Process, Redis, Request, eventually};

pub const TOKEN: &str = "admin-token-for-tests";

/// A configuration with one origin and a route for every path, to which a test adds TOML.
#[derive(Clone)]
pub struct Setup {
    top: String,
    origin: String,
    route: String,
}

impl Setup {
    pub fn new(origin: &Origin) -> Self {
        Self::at(&format!("{:?}", origin.url))
    }

    /// `url` is a TOML value.
    pub fn at(url: &str) -> Self {
        Self {
            top: String::new(),
            origin: format!("url = {url}\n"),
            route: "path = \"/{*rest}\"\n".into(),
        }
    }

    /// Top-level keys, in dotted form.
    pub fn top(mut self, toml: &str) -> Self {
        self.top += &format!("{toml}\n");
        self
    }

    pub fn origin(mut self, toml: &str) -> Self {
        self.origin += &format!("{toml}\n");
        self
    }

    /// Keys of the first route, which more `[[routes]]` may follow.
    pub fn route(mut self, toml: &str) -> Self {
        self.route += &format!("{toml}\n");
        self
    }

    pub fn path(mut self, path: &str) -> Self {
        self.route = self.route.replacen("/{*rest}", path, 1);
        self
    }

    /// With a timeout that a busy machine cannot trip.
    pub fn redis(self, redis: &Redis) -> Self {
        self.top(&format!("redis.url = {:?}\nredis.timeout = \"10s\"", redis.url()))
    }

    pub fn to_toml(&self) -> String {
        let Self { top, origin, route } = self;
        format!("{top}[origins.api]\n{origin}[[routes]]\nname = \"api\"\norigin = \"api\"\n{route}")
    }

    pub async fn start(&self) -> Levee {
        Levee::start(&self.to_toml(), &[]).await
    }

    /// Returns once each node knows the others.
    pub async fn fleet<const N: usize>(&self) -> [Levee; N] {
        let mut nodes = Vec::new();
        for _ in 0..N {
            nodes.push(self.start().await);
        }
        for node in &nodes {
            node.sees_nodes(N).await;
        }
        nodes.try_into().ok().unwrap()
    }

    /// As a process of its own, which can be frozen and killed.
    pub async fn spawn(&self) -> Levee {
        Levee::spawn(&self.to_toml(), &[]).await
    }

    /// A running node, and one that is frozen with `target` in its L1.
    pub async fn pair_with_one_frozen(&self, target: &str) -> (Levee, Levee) {
        let (running, frozen) = (self.start().await, self.spawn().await);
        frozen.get(target).await;
        frozen.process().signal("STOP");
        (running, frozen)
    }
}

pub struct Levee {
    pub address: SocketAddr,
    pub admin_address: SocketAddr,
    pub process: Option<Process>,
    node: Option<Node>,
    folder: TempDir,
}

/// Keys and values that every test's nodes have, whatever their files say.
const FIXED: [(&str, &str); 4] = [
    ("LISTEN", "127.0.0.1:0"),
    ("ADMIN__LISTEN", "127.0.0.1:0"),
    ("ADMIN__TOKEN", TOKEN),
    ("WORKERS", "3"),
];

fn prepare(toml: &str, overrides: &[(&str, &str)]) -> (TempDir, Sources) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("levee.toml");
    std::fs::write(&file, toml).unwrap();
    let environment = FIXED
        .iter()
        .chain(overrides)
        .map(|(key, value)| (format!("LEVEE__{key}"), value.to_string()));
    (folder, Sources { file: Some(file), environment: environment.collect(), flags: Vec::new() })
}

impl Levee {
    pub async fn start(toml: &str, overrides: &[(&str, &str)]) -> Self {
        let (folder, sources) = prepare(toml, overrides);
        let node = Node::start(sources.load().unwrap(), sources).await.unwrap();
        Self {
            address: node.address,
            admin_address: node.admin_address,
            process: None,
            node: Some(node),
            folder,
        }
    }

    /// `environment` is given to the process as it is.
    pub async fn spawn(toml: &str, environment: &[(&str, &str)]) -> Self {
        let (folder, sources) = prepare(toml, &[]);
        let mut command = super::levee(folder.path());
        command.envs(environment.iter().copied());
        Self::serve(command, folder, sources).await
    }

    /// By way of a shell `script`, which gets the program as `$0` and its arguments as `$@`.
    pub async fn spawn_through(script: &str, toml: &str) -> Self {
        let (folder, sources) = prepare(toml, &[]);
        let mut shell = Command::new("sh");
        shell
            .current_dir(folder.path())
            .args(["-c", script])
            .arg(super::levee(folder.path()).get_program());
        Self::serve(shell, folder, sources).await
    }

    async fn serve(mut command: Command, folder: TempDir, mut sources: Sources) -> Self {
        // A test's own variables win.
        sources
            .environment
            .retain(|(name, _)| command.get_envs().all(|(set, _)| set != name.as_str()));
        command.args(["serve", "--config", "levee.toml"]).envs(sources.environment);
        let process = Process::start(command);
        let (address, admin_address) = process.addresses().await;
        Self { address, admin_address, process: Some(process), node: None, folder }
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    pub fn config_file(&self) -> PathBuf {
        self.folder.path().join("levee.toml")
    }

    pub async fn reload_with(&self, setup: &Setup) -> Got {
        std::fs::write(self.config_file(), setup.to_toml()).unwrap();
        self.admin("POST", "/v1/reload").await
    }

    pub async fn stop(self) {
        self.node.unwrap().stop().await;
    }

    pub fn request(&self, method: &str, target: &str) -> Request {
        Request::new(self.address, method, target)
    }

    pub fn get(&self, target: &str) -> Request {
        self.request("GET", target)
    }

    pub fn admin(&self, method: &str, target: &str) -> Request {
        Request::new(self.admin_address, method, target)
            .header("authorization", &format!("Bearer {TOKEN}"))
    }

    pub fn try_purge(&self, selection: Value) -> Request {
        self.admin("POST", "/v1/purge").json(selection)
    }

    pub async fn purge(&self, selection: Value) {
        let got = self.try_purge(selection).await;
        assert_eq!(got.status, 200, "{got:?}");
    }

    pub async fn explain(&self, url: &str, headers: &[&str]) -> Value {
        let mut query = url::form_urlencoded::Serializer::new(String::new());
        let query = query
            .append_pair("url", url)
            .extend_pairs(headers.iter().map(|line| ("header", line)))
            .finish();
        self.admin("GET", &format!("/v1/entries?{query}")).await.json()
    }

    pub async fn status(&self) -> Value {
        self.admin("GET", "/v1/status").await.json()
    }

    /// The sum of the series whose lines contain each of `parts`.
    pub async fn metric(&self, parts: &[&str]) -> f64 {
        let got = self.admin("GET", "/metrics").await;
        let lines = got
            .text()
            .lines()
            .filter(|line| !line.starts_with('#') && parts.iter().all(|part| line.contains(part)));
        let values: Vec<f64> =
            lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
        assert!(!values.is_empty(), "no metric has {parts:?}");
        values.iter().sum()
    }

    pub async fn reaches(&self, parts: &[&str], value: usize) {
        eventually(&format!("{parts:?} is {value}"), async || {
            self.metric(parts).await == value as f64
        })
        .await;
    }

    pub async fn has_waiters(&self, count: usize) {
        self.reaches(&["levee_waiters"], count).await;
    }

    pub async fn has_flights(&self, count: usize) {
        self.reaches(&["levee_flights"], count).await;
    }

    pub async fn sees_nodes(&self, count: usize) {
        self.reaches(&["levee_fleet_nodes", "live"], count).await;
    }

    pub async fn has_redis(&self, up: bool) {
        self.reaches(&["levee_redis_up"], up.into()).await;
    }

    /// A client is answered before its entry is committed, so a test that goes on to break Redis,
    /// or to count on an L2 hit, waits here.
    pub async fn has_in_l2(&self, url: &str, headers: &[&str]) {
        eventually("L2 has the entry", async || {
            self.explain(url, headers).await["tiers"].to_string().contains("l2")
        })
        .await;
    }
}
