//! Shaping an entry for one client: its coding, its conditions, its range and its method.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};

use super::entry::Entry;
use super::heads::{self, Shape};
use super::{CacheRequest, Engine};
use crate::model::time::{self, Millis};
use crate::model::{
    Body, CACHE_STATUS, Error, Forward, Header, Meaning, Outcome, Reason, Recent, Response,
};
use crate::policy::coding::{Accepted, Coding};
use crate::policy::conditional::{self, Validators};
use crate::policy::fields;
use crate::policy::range::{self, Slice};

/// A response with its `Cache-Status`, and what else is to be said of it.
pub struct Answer {
    pub response: Response,
    pub outcome: Outcome,
    pub not_found: bool,
}

impl Answer {
    pub fn new(mut response: Response, outcome: Outcome, not_found: bool) -> Self {
        response.headers_mut().append(CACHE_STATUS, outcome.cache_status());
        Self { response, outcome, not_found }
    }

    pub fn error(error: Error, why: Option<Forward>) -> Self {
        Self::new(error.to_response(), Outcome::Failed { why, error }, error == Error::UnknownId)
    }
}

/// What a request has been given, before it is shaped.
pub(super) enum Served {
    /// `withheld` are headers that were not stored, and go only to the client that fetched them.
    Entry {
        entry: Arc<Entry>,
        outcome: Outcome,
        withheld: Vec<Header>,
    },
    Answer(Answer),
}

impl From<Answer> for Served {
    fn from(answer: Answer) -> Self {
        Self::Answer(answer)
    }
}

impl Served {
    pub fn entry(entry: Arc<Entry>, outcome: Outcome) -> Self {
        Self::Entry { entry, outcome, withheld: Vec::new() }
    }
}

/// Why an entry cannot be sent as things stand.
pub(super) enum Lacks {
    Coding(Coding),
    /// The client accepts no coding that the body has or can be given.
    AnyCoding,
}

pub(super) fn from_entry(
    entry: &Entry,
    ask: &CacheRequest,
    outcome: Outcome,
    now: Millis,
) -> Result<Answer, Lacks> {
    let (envelope, request) = (&entry.envelope, &ask.headers);
    let wants = Wants::of(ask);
    let range =
        wants.range.filter(|_| envelope.status == StatusCode::OK && ask.method == Method::GET);
    let (coding, body) = choose_coding(entry, request, wants.coding, range.is_some())?;

    let age = (now - entry.born).max(0) / time::SECOND;
    let shape = Shape { serial: entry.serial, coding, age, outcome };
    let build = || headers_of(entry, &shape);
    let mut headers =
        if entry.hit_rate.is_hot() { heads::get(&shape, now, build) } else { build() };
    let outcome = shape.outcome;

    let (mut status, mut body) = (envelope.status, body.clone());
    let validators = || Validators::from(|name| headers.get(name));
    if wants.conditions && status.is_success() && validators().are_held_by(request) {
        (status, body) = (StatusCode::NOT_MODIFIED, Bytes::new());
        conditional::reduce_to_304(&mut headers);
    } else if let Some(range) = range.filter(|_| validators().allow_range_for(request)) {
        status = cut_to_range(range, &mut headers, &mut body);
    }
    let mut response = Response::new(Body::Whole(body));
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    Ok(Answer { response, outcome, not_found: envelope.terms.meaning == Meaning::NotFound })
}

fn headers_of(entry: &Entry, &Shape { coding, age, ref outcome, .. }: &Shape) -> HeaderMap {
    let stored = &entry.envelope.headers;
    // Room for `Age`, `Cache-Status` and one more.
    let mut headers = HeaderMap::with_capacity(stored.len() + 3);
    for (name, value) in stored {
        headers.append(name, value.clone());
    }
    if let Some(coding) = coding.filter(|&coding| Some(coding) != entry.coding) {
        relabel(&mut headers, coding);
    }
    thread_local!(static AGES: Recent = const { Recent::new() });
    headers.append(header::AGE, AGES.with(|ages| ages.get(age, || age.into())));
    headers.append(CACHE_STATUS, outcome.cache_status());
    headers
}

/// Found in one pass, which for a usual request is quicker than four look-ups.
#[derive(Default)]
struct Wants<'a> {
    coding: bool,
    conditions: bool,
    range: Option<&'a HeaderValue>,
}

impl<'a> Wants<'a> {
    fn of(ask: &'a CacheRequest) -> Self {
        let mut wants = Self::default();
        for (name, value) in &ask.headers {
            wants.coding |= name == header::ACCEPT_ENCODING;
            wants.conditions |= name == header::IF_NONE_MATCH || name == header::IF_MODIFIED_SINCE;
            wants.range = wants.range.or((name == header::RANGE).then_some(value));
        }
        wants
    }
}

fn choose_coding<'e>(
    entry: &'e Entry,
    request: &HeaderMap,
    names_codings: bool,
    has_range: bool,
) -> Result<(Option<Coding>, &'e Bytes), Lacks> {
    let Some(stored) = entry.coding else { return Ok((None, &entry.envelope.body)) };
    let accepted = names_codings.then(|| Accepted::by(request));
    // Offsets are of use to a client only in the plain body.
    let best =
        accepted.filter(|_| !has_range).map_or(Coding::Identity, |accepted| accepted.best(stored));
    match entry.body_in(best).ok_or(Lacks::Coding(best))? {
        Some(body) => Ok((Some(best), body)),
        None if stored == Coding::Identity || accepted.is_some_and(|a| a.allows(stored)) => {
            Ok((Some(stored), &entry.envelope.body))
        }
        None => Err(Lacks::AnyCoding),
    }
}

fn relabel(headers: &mut HeaderMap, coding: Coding) {
    match coding {
        Coding::Identity => headers.remove(header::CONTENT_ENCODING),
        coding => headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static(coding.name())),
    };
    if let Some(etag) = headers.get_mut(header::ETAG) {
        *etag = conditional::recoded_etag(etag, coding);
    }
}

fn cut_to_range(range: &HeaderValue, headers: &mut HeaderMap, body: &mut Bytes) -> StatusCode {
    let length = body.len();
    let (status, part) = match range::slice(range.as_bytes(), length) {
        Slice::Whole => return StatusCode::OK,
        Slice::Part(part) => {
            *body = body.slice(part.clone());
            (StatusCode::PARTIAL_CONTENT, format!("{}-{}", part.start, part.end - 1))
        }
        Slice::Unsatisfiable => {
            // The entry's lifetime must not let a cache downstream keep this in its place.
            *body = Bytes::new();
            fields::remove_where(headers, |name| name != CACHE_STATUS);
            (StatusCode::RANGE_NOT_SATISFIABLE, "*".into())
        }
    };
    let value = HeaderValue::try_from(format!("bytes {part}/{length}"));
    headers.insert(header::CONTENT_RANGE, value.expect("numbers are valid in a header"));
    status
}

impl Engine {
    /// Shapes what was served, first making the coding that the client wants if it is missing.
    pub(super) async fn deliver(
        self: &Arc<Self>,
        ask: &Arc<CacheRequest>,
        served: Served,
    ) -> Answer {
        let (entry, outcome, withheld) = match served {
            Served::Answer(answer) => return answer,
            Served::Entry { entry, outcome, withheld } => (entry, outcome, withheld),
        };
        let shape = || from_entry(&entry, ask, outcome.clone(), time::now());
        let mut shaped = shape();
        if let Err(Lacks::Coding(coding)) = shaped {
            let (engine, entry, limit) = (self.clone(), entry.clone(), ask.route.max_body());
            let recode = move || {
                if entry.body_in(coding).is_none() {
                    entry.recode(coding, limit);
                    engine.l1.reweigh(&entry);
                }
            };
            Box::pin(self.aside_if(true, recode)).await;
            shaped = shape();
        }
        match shaped {
            Ok(mut answer) => {
                for (name, value) in withheld {
                    answer.response.headers_mut().append(name, value);
                }
                answer
            }
            Err(_) => Box::pin(self.relay(ask, None, Forward::Request, Reason::Coding)).await,
        }
    }
}
