//! Generated clients, each of which checks its answers against what the origin would have said.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use fastrand::Rng;
use http::HeaderMap;
use levee::policy::coding::Coding;
use parking_lot::Mutex;

use super::site::{Answer, Quirk, ROUTES, Resource, header};
use super::world::World;
use crate::support::*;

const BROWSER: &str = "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8";

#[rustfmt::skip]
const PROGRAMS: [&[(&str, &str)]; 6] = [
    &[("user-agent", "curl/8.5.0"), ("accept", "*/*")],
    &[("accept", BROWSER), ("accept-encoding", "gzip, deflate, br, zstd"), ("accept-language", "de-DE,de;q=0.9")],
    &[("accept", "application/json, text/plain, */*"), ("accept-encoding", "gzip, br"), ("accept-language", "en-GB"), ("origin", "https://app.example")],
    &[("accept", "*/*"), ("x-requested-with", "XMLHttpRequest"), ("origin", "https://other.example")],
    &[("accept", "application/xml"), ("accept-encoding", "gzip")],
    &[("accept", "application/json"), ("postman-token", "1")],
];

#[rustfmt::skip]
const IDENTITIES: [Option<(&str, &str)>; 10] = [
    None, None, None, None,
    Some(("authorization", "Bearer alice")), Some(("authorization", "Bearer bob")),
    Some(("cookie", "theme=dark; sid=carol")), Some(("cookie", "sid=dave")),
    Some(("cookie", "theme=dark")), Some(("x-api-key", "erin")),
];

/// The headers that tell a client what it has been given.
const COMPARED: [&str; 4] =
    ["content-type", "content-language", "content-range", "access-control-allow-origin"];
/// The origin never sends the same value of these twice.
const GIVEN_ONCE: [&str; 3] = ["x-auth-token", "set-cookie", "x-correlation-id"];

#[derive(Default)]
pub struct Findings {
    /// One example for each kind of resource and of difference.
    pub faults: BTreeMap<(Quirk, String), String>,
    pub reads: usize,
    pub hits: usize,
    /// Each of the values that are given once, with the token of the client that got it.
    given: HashMap<String, String>,
}

pub struct Client {
    headers: HeaderMap,
    random: Rng,
    /// The responses that it can revalidate, by target.
    kept: HashMap<String, (String, Answer)>,
}

impl Client {
    pub fn generate(number: usize, random: &mut Rng) -> Self {
        let lines = PROGRAMS[random.usize(..PROGRAMS.len())]
            .iter()
            .chain(&IDENTITIES[number % IDENTITIES.len()]);
        let headers =
            lines.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        Self { headers, random: random.fork(), kept: HashMap::new() }
    }

    pub async fn act(&mut self, world: &World, nodes: &[Levee], findings: &Mutex<Findings>) {
        let random = &mut self.random;
        let (resource, node) =
            (random.choice(&world.resources).unwrap(), random.choice(nodes).unwrap());
        let name = if random.u8(..4) == 0 { "a%40b" } else { "a@b" };
        let target = format!("/{}/{}/{name}", ROUTES[resource.route].0, resource.number);
        match random.u8(..40) {
            0 => _ = world.change(resource),
            1 => {
                let got = send(node, "PUT", &target, &self.headers).await;
                match got.text().parse() {
                    Ok(ended) => world.acknowledge(resource, ended),
                    Err(_) => findings.lock().note(
                        resource,
                        "a write is refused".into(),
                        format!("{got:?}"),
                    ),
                }
            }
            2..6 => self.read(world, resource, node, "HEAD", target, findings).await,
            _ => self.read(world, resource, node, "GET", target, findings).await,
        }
    }

    async fn read(
        &mut self,
        world: &World,
        resource: &Resource,
        node: &Levee,
        method: &str,
        mut target: String,
        findings: &Mutex<Findings>,
    ) {
        let mut headers = self.headers.clone();
        let mut add =
            |name: &'static str, value: &str| headers.insert(name, value.parse().unwrap());
        match (resource.quirk, self.random.usize(..4)) {
            (Quirk::PagesByQuery, page @ 1..) => target += &format!("?page={page}"),
            (Quirk::PagesByRange, page @ 1..) => {
                _ = add("range", ["3-5", "items=3-5", "6-8"][page - 1])
            }
            (Quirk::SignsItsMethod, 2..) => _ = add("x-signature", method),
            _ => {}
        }
        let revalidates = method == "GET" && resource.quirk != Quirk::PagesByRange;
        let kept = self.kept.get(&target).filter(|_| revalidates && self.random.bool());
        if let Some((tag, _)) = kept {
            add("if-none-match", tag);
        }
        let began = Instant::now();
        let got = send(node, method, &target, &headers).await;
        let given = match kept {
            Some((_, answer)) if got.status == 304 => answer.clone(),
            _ => as_given(&got),
        };
        let admissible = world.admissible(resource, began, target.contains('?'));
        let expected: Vec<_> = admissible
            .map(|version| as_expected(resource.answer(version, method, &target, &headers), method))
            .collect();
        let example = || {
            format!(
                "{resource:?} ({})\n  {method} {target} {headers:?}\n  got {got:?}\n  not {:?}",
                resource.habit(),
                expected.last()
            )
        };
        let mut findings = findings.lock();
        (findings.reads, findings.hits) =
            (findings.reads + 1, findings.hits + usize::from(got.is_hit()));
        // The gateway may back off from a URL that fails, with an error of its own.
        let both_fail = given.status >= 500
            && expected.iter().all(|answer| matches!(answer.status, 429 | 500..));
        if !expected.contains(&given) && !both_fail {
            return findings.note(
                resource,
                difference(&given, expected.last().unwrap()),
                example(),
            );
        }
        if !header(&headers, "accept-encoding").contains(header(&got.headers, "content-encoding")) {
            findings.note(resource, "a coding that was not asked for".into(), example());
        }
        for name in GIVEN_ONCE.into_iter().filter(|name| got.headers.contains_key(*name)) {
            let caller = header(&headers, "authorization");
            // Where the key holds the caller, an entry may keep that caller's own token.
            let is_own = |first: &str| {
                name == "x-auth-token"
                    && ROUTES[resource.route].0 == "keyed"
                    && !caller.is_empty()
                    && first == caller
            };
            if findings
                .given
                .insert(got.header(name), caller.into())
                .is_some_and(|first| !is_own(&first))
            {
                findings.note(resource, format!("another's {name}"), example());
            }
        }
        if revalidates && got.status == 200 && got.headers.contains_key("etag") {
            self.kept.insert(target, (got.header("etag"), given));
        }
    }
}

impl Findings {
    fn note(&mut self, resource: &Resource, difference: String, example: String) {
        self.faults.entry((resource.quirk, difference)).or_insert(example);
    }
}

async fn send(node: &Levee, method: &str, target: &str, headers: &HeaderMap) -> Got {
    let add = |request: Request, (name, value): (&http::HeaderName, &http::HeaderValue)| {
        request.header(name.as_str(), value.to_str().unwrap())
    };
    headers.iter().fold(node.request(method, target), add).await
}

fn as_given(got: &Got) -> Answer {
    let coding =
        Coding::of(&got.headers).filter(|_| !got.body.is_empty()).unwrap_or(Coding::Identity);
    let present = COMPARED.into_iter().filter(|name| got.headers.contains_key(*name));
    Answer {
        status: got.status,
        headers: present.map(|name| (name, got.header(name))).collect(),
        body: String::from_utf8(coding.decode(&got.body, 1 << 20).unwrap()).unwrap(),
    }
}

fn as_expected(Answer { status, headers, body }: Answer, method: &str) -> Answer {
    let sent = |name| headers.iter().find(|(sent, _)| *sent == name).cloned();
    let body = if method == "HEAD" { String::new() } else { body };
    Answer { status, headers: COMPARED.into_iter().filter_map(sent).collect(), body }
}

fn difference(given: &Answer, expected: &Answer) -> String {
    let part = |answer: &Answer, from, to| {
        answer
            .body
            .split(from)
            .nth(1)
            .and_then(|rest: &str| rest.split(to).next())
            .map(str::to_owned)
    };
    if given.status != expected.status {
        format!("{} in place of {}", given.status, expected.status)
    } else if part(given, " for ", " as ") != part(expected, " for ", " as ") {
        "another caller's body".into()
    } else if given.headers != expected.headers
        || part(given, " as ", " ") != part(expected, " as ", " ")
    {
        "another form, page or set of headers".into()
    } else {
        "an old version".into()
    }
}
