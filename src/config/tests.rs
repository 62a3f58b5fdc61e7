use super::*;

const MINIMAL: &str = r#"
[origins.api]
url = "http://127.0.0.1:9000"

[[routes]]
name = "users"
path = "/users/{id}"
origin = "api"
"#;

fn load_named(name: &str, text: &str, sources: Sources) -> Result<Config, String> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join(name);
    std::fs::write(&file, text).unwrap();
    Sources { file: Some(file), ..sources }.load().map_err(|error| error.to_string())
}

fn load(text: &str) -> Result<Config, String> {
    load_named("levee.toml", text, Sources::default())
}

impl Config {
    pub fn from_toml(text: &str) -> Self {
        load(text).unwrap()
    }
}

fn pairs(pairs: &[(&str, &str)]) -> Vec<(String, String)> {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

#[test]
fn a_file_saved_on_windows_loads_in_either_format() {
    let yaml = "origins:\n  api:\n    url: http://127.0.0.1:9000 \n\nroutes:\n  - name: users\n    \
                path: /users/{id}\n    origin: api\n";
    let clean = format!("{:?}", load(MINIMAL).unwrap());
    for (name, text) in [("levee.toml", MINIMAL), ("levee.YML", yaml)] {
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(format!("{:?}", load_named(name, &saved, Sources::default()).unwrap()), clean);
    }
}

#[test]
fn durations_are_written_three_ways() {
    for written in ["\"60s\"", "\"1 min\"", "60", "\"60\"", "60.0"] {
        let config = load(&format!("{MINIMAL}ttl = {written}")).unwrap();
        assert_eq!(config.routes[0].ttl.unwrap().cold, Duration::from_mins(1), "{written}");
    }
}

#[test]
fn the_environment_overrides_the_file_and_flags_override_both() {
    let sources = Sources {
        file: None,
        environment: pairs(&[
            ("LEVEE_PORT", "tcp://service:80"),
            ("LEVEE__ADMIN__TOKEN", "007"),
            ("LEVEE__LISTEN", "127.0.0.1:2"),
            ("LEVEE__ROUTES__0__KEY__SORT_QUERY", "true"),
            ("LEVEE__ORIGINS__API__MAX_CONCURRENCY", "7"),
            ("LEVEE__TRUSTED_PROXIES", "10.0.0.0/8, ::1"),
        ]),
        flags: pairs(&[("listen", "127.0.0.1:3")]),
    };
    let config =
        load_named("a.toml", &format!("listen = \"127.0.0.1:1\"{MINIMAL}"), sources).unwrap();
    assert_eq!(config.listen.port(), 3);
    assert_eq!(config.admin.token.unwrap().expose(), "007");
    assert!(config.routes[0].key.sort_query);
    assert_eq!(config.origins["api"].max_concurrency, 7);
    assert_eq!(config.trusted_proxies.len(), 2);
}

#[test]
fn a_mistake_names_its_key_and_the_fix() {
    let route = "[[routes]]\nname = \"b\"\norigin = \"api\"\npath";
    for (added, expected) in [
        ("tll = 5", "routes[0].tll: unknown key; "),
        ("stratgy = 5", "routes[0].stratgy: unknown key; did you mean strategy?"),
        ("ttl = \"soon\"", "routes[0].ttl: \"soon\" is not valid; write a duration"),
        ("ttl = \"1M\"", "routes[0].ttl: \"1M\" is not valid"),
        ("ignore_cookies = true", "it belongs in a route, as key.ignore_cookies"),
        ("listen = \"127.0.0.1:1\"", "it belongs at the top of the file"),
        ("[admin]\ntoken = \"${TOKEN}\"", "admin.token: variables are not expanded"),
        ("[l1]\nmax_size = 256", "l1.max_size: a bare number is bytes"),
        ("[redis]\ntimeout = 100", "redis.timeout: is over 30s"),
        ("ttl = -1", "routes[0].ttl: \"-1\" is not valid"),
        ("ttl = { hot = 5 }", "routes[0].ttl: must be one value, or a table with exactly"),
        ("jitter = 10", "routes[0].jitter: \"10\" is not valid"),
        ("strategy = \"lazy\"", "write one of auto, logical, mutex"),
        ("override_ttl = true", "routes[0].override_ttl: needs a ttl"),
        ("strip_prefix = \"/use\"", "routes[0].strip_prefix: must be the first whole segments"),
        ("host = \"a.example:80\"", "routes[0].host: must be one host name"),
        ("tags = [\"u:{uid}\"]", "routes[0].tags: the path /users/{id} has no {uid}"),
        ("classify = { ok = [0] }", "routes[0].classify: pointer is missing"),
        ("cors = { origins = [\"https://a.example/\"] }", "routes[0].cors.origins: write"),
        ("cors = { origins = \"*\", credentials = true }", "would let any site read"),
        ("[origins.b]\nurl = \"localhost:9\"", "origins.b.url: must start with http://"),
        ("[origins.b]\ntimeout = 1", "origins.b.url: is missing"),
        ("[origins.b]\nurl = \"http://b\"\nmax_concurrency = 0.4", "write a whole number"),
        ("[redis]\nnamespace = \"a{b}\"", "redis.namespace: use up to 64 letters"),
        (&format!("{route} = \"/users/{{x}}\""), "routes[1].path: matches the same requests as"),
        (&format!("{route} = \"/a/:id\""), "routes[1].path: write a parameter as {id}"),
        (&format!("{route} = \"/caf\u{e9}\""), "as /caf%C3%A9"),
        ("[[routes]]\nname = \"b\"\npath = \"/\"\norigin = \"apii\"", "did you mean api?"),
    ] {
        let error = load(&format!("{MINIMAL}{added}")).unwrap_err();
        assert!(error.contains(expected), "{added}: {error}");
    }
}

#[test]
fn settings_that_could_share_a_private_response_are_refused() {
    let keyed = "key.headers = [\"authorization\"]";
    let ignore = "ignore_response_headers = [\"cache-control\"]";
    for (added, key) in [
        (ignore, "ignore_response_headers"),
        (&format!("{ignore}\nkey.headers = [\"accept\"]"), "ignore_response_headers"),
        (
            &format!("{ignore}\n{keyed}\nkey.ignore_headers = [\"x-api-key\"]"),
            "ignore_response_headers",
        ),
        ("key.ignore_headers = [\"Authorization\"]", "key.ignore_headers"),
        ("key.ignore_cookies = [\"*\"]", "key.ignore_cookies"),
        ("key.ignore_cookies = [\"PHPSESSID\"]", "key.ignore_cookies"),
    ] {
        let error = load(&format!("{MINIMAL}{added}")).unwrap_err();
        assert!(error.starts_with(&format!("routes[0].{key}: ")), "{added}: {error}");
    }
    load(&format!("{MINIMAL}{ignore}\n{keyed}")).unwrap();
}

#[test]
fn a_prefix_can_be_stripped_under_a_wildcard() {
    let config =
        load(&format!("{}strip_prefix = \"/v1/\"", MINIMAL.replace("/users/{id}", "/{*rest}")));
    assert_eq!(config.unwrap().routes[0].strip_prefix.as_deref(), Some("/v1"));
}

#[test]
fn errors_never_echo_a_secret() {
    for added in [
        "[admin]\ntoken = \"hunter2",
        "[admin]\ntoken = [\"hunter2\"]",
        "[admin]\ntoken = \"hunter2 x\"",
        "[origins.b]\nurl = \"http://me:hunter2@b\"",
        "[origins.b]\nurl = \"http://b/?key=hunter2\"",
        "[origins.b]\nurl = \"http://b\"\nset_headers = { a = \"hunter2\\nx\" }",
        "[origins]\nb = \"http://b/?key=hunter2\"",
    ] {
        let error = load(&format!("{MINIMAL}{added}")).unwrap_err();
        assert!(!error.contains("hunter2"), "{error}");
    }
}
