//! A generated API. Its answer is a pure function of a resource, its version and a request.

use std::time::Duration;

use fastrand::Rng;
use http::HeaderMap;

/// Each prefix is a route, with its settings and the seconds of `ttl` and of stale that they allow.
pub const ROUTES: [(&str, &str, u64, u64); 5] = [
    ("plain", "", 0, 0),
    ("brief", "ttl = \"1s\"", 1, 0),
    ("long", "ttl = \"60s\"", 60, 0),
    ("stale", "stale_while_revalidate = \"1s\"", 0, 1),
    ("keyed", "ttl = \"60s\"\nkey.headers = [\"authorization\"]", 60, 0),
];
const NEGATIVE_TTL: u64 = 5;

type Headers = &'static [(&'static str, &'static str)];

/// What frameworks send unasked, and what their manuals suggest, with the lifetime that it states.
#[rustfmt::skip]
const HABITS: [(&str, Option<u64>, Headers); 17] = [
    ("Django", None, &[("vary", "Cookie")]),
    ("Django never_cache", Some(0), &[("cache-control", "max-age=0, no-cache, no-store, must-revalidate, private")]),
    ("Django cache_page", Some(60), &[("cache-control", "max-age=60"), ("vary", "Cookie")]),
    ("Rails", Some(0), &[("cache-control", "max-age=0, private, must-revalidate")]),
    ("Rails without a validator", Some(0), &[("cache-control", "no-cache")]),
    ("Rails expires_in", Some(1), &[("cache-control", "max-age=1, public")]),
    ("Express", None, &[("x-powered-by", "Express")]),
    ("Express sendFile", Some(0), &[("cache-control", "public, max-age=0")]),
    ("Spring MVC", None, &[("vary", "Origin"), ("vary", "Access-Control-Request-Method")]),
    ("Spring Security", Some(0), &[("cache-control", "no-cache, no-store, max-age=0, must-revalidate"), ("pragma", "no-cache"), ("expires", "0")]),
    ("Spring mustRevalidate", Some(60), &[("cache-control", "max-age=60, must-revalidate")]),
    ("Spring with an ETag", Some(0), &[("cache-control", "max-age=0, must-revalidate")]),
    ("ASP.NET", Some(0), &[("cache-control", "private")]),
    ("ASP.NET Web API", Some(0), &[("cache-control", "no-cache"), ("pragma", "no-cache"), ("expires", "-1")]),
    ("ASP.NET Core", None, &[("server", "Kestrel")]),
    ("ASP.NET ResponseCache", Some(60), &[("cache-control", "public,max-age=60")]),
    ("Flask", Some(1), &[("cache-control", "max-age=1")]),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Public,
    /// Each caller has their own, and visitors a guest's.
    Personal,
    /// The same, with a 401 for visitors.
    SignedIn,
    /// The same, with a 401 that is marked `public`.
    SignedInBehindPublic401,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Quirk {
    None,
    ChoosesByAccept,
    ChoosesByLanguage,
    ChoosesByRequestedWith,
    PagesByQuery,
    PagesByRange,
    CorsOnlyWhenAsked,
    Compresses,
    GivesToken,
    GivesCookie,
    GivesRequestId,
    FailsForAlice,
    LimitsAlice,
    ComesAndGoes,
    SignsItsMethod,
    TimesOutAfterWrites,
}

#[rustfmt::skip]
const QUIRKS: [Quirk; 17] = {
    use Quirk::*;
    [
        None, None, ChoosesByAccept, ChoosesByLanguage, ChoosesByRequestedWith, PagesByQuery,
        PagesByRange, CorsOnlyWhenAsked, Compresses, GivesToken, GivesCookie, GivesRequestId,
        FailsForAlice, LimitsAlice, ComesAndGoes, SignsItsMethod, TimesOutAfterWrites,
    ]
};

#[derive(Debug)]
pub struct Resource {
    pub number: usize,
    pub route: usize,
    pub access: Access,
    pub quirk: Quirk,
    habit: usize,
    /// Its ETag is its row's version, and so the same for every caller and form.
    has_validator: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: String,
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).map_or("", |value| value.to_str().unwrap())
}

fn caller(request: &HeaderMap) -> Option<&str> {
    let session = header(request, "cookie").split("; ").find_map(|pair| pair.strip_prefix("sid="));
    let token = header(request, "authorization").strip_prefix("Bearer ");
    token.or(session).or(Some(header(request, "x-api-key")).filter(|key| !key.is_empty()))
}

impl Resource {
    pub fn generate(number: usize, random: &mut Rng) -> Self {
        use Access::*;
        let mut resource = Self {
            number,
            route: random.usize(..ROUTES.len()),
            access: [Public, Public, Personal, SignedIn, SignedInBehindPublic401]
                [random.usize(..5)],
            quirk: QUIRKS[random.usize(..QUIRKS.len())],
            habit: random.usize(..HABITS.len()),
            has_validator: random.bool(),
        };
        // An origin that calls a response public, for a time, is taken at its word.
        let (_, lifetime, headers) = HABITS[resource.habit];
        if lifetime > Some(0) && headers[0].1.contains("public") {
            resource.access = Public;
            if matches!(
                resource.quirk,
                Quirk::FailsForAlice | Quirk::LimitsAlice | Quirk::SignsItsMethod
            ) {
                resource.quirk = Quirk::None;
            }
        }
        resource
    }

    pub fn habit(&self) -> &'static str {
        HABITS[self.habit].0
    }

    /// How long after a change, which the gateway was not told of, it may give the old answer.
    pub fn allowed_age(&self) -> Duration {
        let (_, _, ttl, stale) = ROUTES[self.route];
        let mut lifetime = HABITS[self.habit].1.unwrap_or(ttl);
        if self.quirk == Quirk::ComesAndGoes && ttl > 0 {
            lifetime = lifetime.max(NEGATIVE_TTL);
        }
        // Ages are whole seconds.
        Duration::from_secs(if lifetime + stale == 0 { 0 } else { lifetime + stale + 1 })
    }

    pub fn answer(
        &self,
        version: usize,
        method: &str,
        target: &str,
        request: &HeaderMap,
    ) -> Answer {
        let caller = caller(request);
        let refusal = |status, headers: Headers| Answer {
            status,
            headers: headers.iter().map(|&(name, value)| (name, value.into())).collect(),
            body: format!("refused with {status}"),
        };
        let signed = header(request, "x-signature");
        match (self.access, self.quirk, caller) {
            (Access::SignedIn, _, None) => refusal(401, &[]),
            (Access::SignedInBehindPublic401, _, None) => {
                refusal(401, &[("cache-control", "public, max-age=60")])
            }
            (_, Quirk::FailsForAlice, Some("alice")) => refusal(500, &[]),
            (_, Quirk::LimitsAlice, Some("alice")) => refusal(429, &[("retry-after", "60")]),
            (_, Quirk::ComesAndGoes, _) if version % 2 == 1 => refusal(404, &[]),
            (_, Quirk::SignsItsMethod, _) if !signed.is_empty() && signed != method => {
                refusal(403, &[])
            }
            (Access::Public, ..) => self.representation(version, "all", target, request),
            _ => self.representation(version, caller.unwrap_or("a guest"), target, request),
        }
    }

    fn representation(
        &self,
        version: usize,
        owner: &str,
        target: &str,
        request: &HeaderMap,
    ) -> Answer {
        let (_, lifetime, habit) = HABITS[self.habit];
        let mut headers: Vec<_> = habit.iter().map(|&(name, value)| (name, value.into())).collect();
        let (mut content_type, mut form, mut varies) = ("application/json", "", None);
        let asked = |name| header(request, name);
        match self.quirk {
            Quirk::ChoosesByAccept => {
                if asked("accept").starts_with("text/html")
                    || asked("accept").starts_with("application/xml")
                {
                    (content_type, form) = ("application/xml", "xml");
                }
                varies = Some("Accept");
            }
            Quirk::ChoosesByLanguage => {
                form = if asked("accept-language").starts_with("de") { "de" } else { "en" };
                headers.push(("content-language", form.into()));
                varies = Some("Accept-Language");
            }
            Quirk::ChoosesByRequestedWith => {
                (form, varies) = (asked("x-requested-with"), Some("X-Requested-With"));
            }
            Quirk::PagesByQuery => form = target.split_once('?').map_or("", |(_, query)| query),
            Quirk::PagesByRange => {
                form = Some(asked("range")).filter(|range| !range.is_empty()).unwrap_or("0-2");
                headers.push(("content-range", format!("{form}/*")));
            }
            Quirk::CorsOnlyWhenAsked if !asked("origin").is_empty() => {
                headers.push(("access-control-allow-origin", asked("origin").into()));
            }
            Quirk::Compresses => headers.push(("vary", "Accept-Encoding".into())),
            _ => {}
        }
        // Only an origin that has thought about caches says what it chose by.
        if let Some(name) = varies.filter(|_| lifetime > Some(0)) {
            headers.push(("vary", name.into()));
        }
        if self.has_validator {
            headers.push(("etag", format!("W/\"{version}\"")));
        }
        headers.push(("content-type", content_type.into()));
        let padding = " ".repeat(self.number % 3 * 400);
        let body = format!(
            "resource {} at version {version} for {owner} as {form:?}{padding}",
            self.number
        );
        Answer { status: 200, headers, body }
    }
}
