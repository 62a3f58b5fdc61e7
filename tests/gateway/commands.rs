//! The `levee` command, as a user runs it.

use std::os::unix::fs::PermissionsExt;

use tempfile::TempDir;

use crate::support::*;

struct Ran {
    code: i32,
    output: String,
}

/// A user's home, and the nodes that their commands go to.
struct Shell {
    home: TempDir,
    admin: Vec<String>,
    token: &'static str,
}

impl Shell {
    fn new(nodes: &[&Levee]) -> Self {
        let admin = nodes
            .iter()
            .flat_map(|node| ["--admin".into(), node.admin_address.to_string()])
            .collect();
        Self { home: tempfile::tempdir().unwrap(), admin, token: TOKEN }
    }

    fn save(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.home.path().join(name), bytes).unwrap();
    }

    async fn run(&self, words: &str) -> Ran {
        let mut command = levee(self.home.path());
        command.args(words.split(' ')).args(&self.admin).env("LEVEE_ADMIN_TOKEN", self.token);
        let mut process = Process::start(command);
        Ran { code: process.exit().await.code().unwrap(), output: process.output() }
    }

    async fn expect(&self, words: &str, code: i32, text: &str) {
        let ran = self.run(words).await;
        assert!(
            ran.code == code && ran.output.contains(text),
            "levee {words}: exit {}\n{}",
            ran.code,
            ran.output
        );
    }
}

const ANY_PORTS: [&str; 4] = ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"];

#[tokio::test]
async fn flags_alone_run_a_gateway_whose_generated_token_the_commands_find() {
    let origin = Origin::start(|seen| Reply::status(200, seen.number)).await;
    let mut shell = Shell { token: "", ..Shell::new(&[]) };
    let mut command = levee(shell.home.path());
    command
        .args(["serve", "--origin", &origin.url, "--ttl", "1 min", "--ignore-cookies", "_ga*,_fbp"])
        .args(ANY_PORTS);
    let server = Process::start(command);
    let (address, admin) = server.addresses().await;
    let get = || Request::new(address, "GET", "/").header("cookie", "_ga=1; _fbp=2");
    assert_eq!([get().await.text(), get().await.text()], ["1", "1"]);

    let token_file = shell.home.path().join(".local/state/levee/admin-token");
    assert_eq!(std::fs::metadata(&token_file).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!server.output().contains(std::fs::read_to_string(token_file).unwrap().trim()));
    shell.admin = vec!["--admin".into(), admin.to_string()];
    shell.expect("purge /", 0, "purged on 1 of 1 nodes").await;
    assert_eq!(get().await.text(), "2");
    shell.token = "wrong";
    shell.expect("status", 1, "the admin token is wrong").await;
    shell.admin = vec!["--admin".into(), address.to_string()];
    shell.expect("status", 1, "the gateway's own address").await;
}

#[tokio::test]
async fn the_demo_runs_and_its_first_curl_line_works() {
    let home = tempfile::tempdir().unwrap();
    let mut command = levee(home.path());
    command.arg("demo").args(ANY_PORTS);
    let demo = Process::start(command);
    let (address, _) = demo.addresses().await;
    demo.says(&format!("curl -i http://{address}/products/1")).await;
    assert_eq!(Request::new(address, "GET", "/products/1").await.json()["fetch"], 1);
    assert!(Request::new(address, "GET", "/products/1").await.is_hit());
}

#[tokio::test]
async fn mistakes_in_files_and_flags_name_their_cause() {
    let shell = Shell::new(&[]);
    let good = Setup::at("\"http://127.0.0.1:1\"");
    shell.save("good.toml", format!("\u{feff}{}", good.to_toml().replace('\n', "\r\n")));
    shell.save("typo.toml", good.clone().origin("timeuot = 1").to_toml());
    shell.save("redis.toml", good.top("redis.url = \"localhost:6379\"").to_toml());
    shell.expect("check --config good.toml", 0, "good.toml is valid").await;
    shell
        .expect(
            "check --config typo.toml",
            1,
            "origins.api.timeuot: unknown key; did you mean timeout?",
        )
        .await;
    shell.expect("check --config redis.toml", 1, "redis.url: is not a Redis URL").await;
    shell.expect("check --config absent.yaml", 1, "absent.yaml: No such file").await;
    shell.expect("serve --origin localhost:9000", 1, "--origin: must start with http://").await;
    shell
        .expect("serve --origin http://127.0.0.1:1 --ttl soon", 1, "--ttl: \"soon\" is not valid")
        .await;
    shell.expect("purge", 2, "--prefix").await;
    shell.expect("completions bash", 0, "complete -F").await;
    shell
        .expect(
            &format!("migrate --redis redis://127.0.0.1:{}", free_port()),
            1,
            "cannot connect to Redis",
        )
        .await;
    let redis = Redis::start().await;
    shell
        .expect(&format!("migrate --redis {}", redis.url()), 0, "schema 1; steps applied: 1")
        .await;
}

#[tokio::test]
async fn warm_and_purge_report_on_each_region_and_one_that_is_down_stops_no_other() {
    let origin = Origin::start(|seen| {
        Reply::with(if seen.target == "/me" { "private" } else { "max-age=600" }, "")
    })
    .await;
    let regions = [Setup::new(&origin).start().await, Setup::new(&origin).start().await];
    let mut shell = Shell::new(&regions.each_ref());
    shell.save("urls.txt", "\u{feff}# Pages\r\n/a\r\n\r\n/b \r\n");
    shell.save("utf16.txt", b"\xff\xfe/\0a\0");
    shell
        .expect("warm --file urls.txt", 0, &format!("{}: done: 2 stored", regions[1].admin_address))
        .await;
    shell.expect("warm /a /me", 3, "/me: the origin sent Cache-Control: private").await;
    shell.expect("warm --file utf16.txt", 1, "utf16.txt: line 1: is not UTF-8").await;
    assert!(regions[0].get("/b").await.is_hit());

    shell.admin.splice(..0, ["--admin".into(), format!("127.0.0.1:{}", free_port())]);
    let ran = shell.run("purge --prefix / --json").await;
    let answers: serde_json::Value =
        serde_json::from_str(&ran.output[ran.output.find("[\n").unwrap()..]).unwrap();
    assert_eq!(
        (ran.code, answers[0]["error"].is_string(), &answers[2]["acknowledged"]),
        (1, true, &json!(1))
    );
    assert!(!regions[1].get("/b").await.is_hit());
}

#[tokio::test]
async fn explain_and_status_name_the_reason_and_the_setting_that_fixes_it() {
    let origin = Origin::start(|_| Reply::status(200, "")).await;
    let node = Setup::new(&origin).route("ttl = 600").start().await;
    let shell = Shell::new(&[&node]);
    node.get("/a").await;
    for _ in 0..3 {
        node.get("/a").header("x-org", "7").await;
    }
    shell.expect("explain /a", 0, "stored, and fresh for").await;
    shell.expect("explain /a -H X-Org:7", 0, "key.ignore_headers").await;
    node.get("/b").header("cookie", "_ga=1").await;
    shell.expect("explain /b", 0, "(credentials: cookie)").await;
    shell.expect("status", 0, "3 x the origin states no lifetime").await;
    shell
        .expect("status", 0, "(unknown-header: x-org)\n    fix: add the header to key.headers")
        .await;
}

#[tokio::test]
async fn pins_and_guards_are_driven_from_the_command_line() {
    let origin = Origin::counting().await;
    let node = crate::guards::guarded(&origin, "probe_rate = 0").start().await;
    let shell = Shell::new(&[&node]);
    shell.save("ids.txt", "1\r\n2\r\n");
    shell.save("empty.txt", "");
    shell.expect("guard load api ids.txt", 0, "loaded 2 ids on 1 of 1 nodes").await;
    shell.expect("guard load api empty.txt", 1, "empty.txt is empty").await;
    shell.save("ids.json", "[1, 2]");
    shell.expect("guard load api ids.json", 1, "line 1: looks like JSON").await;
    shell.save("ids.csv", "name,id\nAnn,1\nJo,2\n");
    shell.expect("guard load api ids.csv", 1, "several columns: \"name\", \"id\"").await;
    shell.expect("guard load api ids.csv --column id --force", 0, "loaded 2 ids").await;
    shell.expect("guard add api 3", 0, "added 1 ids").await;
    shell.expect("guard status api", 0, "about 3 ids").await;
    shell.expect("guard status list", 1, "has no guard").await;
    shell.expect("pin /items/1 --every 30s", 0, "pinned on 1 of 1 nodes").await;
    shell.expect("pin list", 0, "/items/1 every 30s").await;
    shell.expect("pin add /items/2 --every never", 1, "every must be a duration").await;
    shell.expect("pin remove /items/1", 0, "unpinned").await;
}
