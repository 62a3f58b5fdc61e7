//! Shaping an entry for one client: its coding, its conditions, its range and its method.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};

use super::l1::Entry;
use super::request::CacheRequest;
use crate::model::time::{self, Millis};
use crate::model::{
    Body, CACHE_STATUS, Error, Forward, Header, Meaning, Outcome, Reason, Response,
};
use crate::origin::OriginResponse;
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

    pub fn relayed(
        OriginResponse { head, body, meaning, .. }: OriginResponse,
        outcome: Outcome,
    ) -> Self {
        Self::new(
            Response::from_parts(head, body.into_body()),
            outcome,
            meaning == Meaning::NotFound,
        )
    }

    /// For the gateway's own request, whose response was not stored and has no reader.
    pub fn unstored(status: StatusCode, why: Forward, reason: Reason) -> Self {
        let mut response = Response::new(Body::empty());
        *response.status_mut() = status;
        Self::new(response, Outcome::Uncached { why, reason, header: None }, false)
    }

    pub fn with_headers(mut self, headers: impl IntoIterator<Item = Header>) -> Self {
        for (name, value) in headers {
            self.response.headers_mut().append(name, value);
        }
        self
    }

    /// Becomes a 304 if the client has this version already, and says whether it did.
    pub fn meet_conditions(&mut self, request: &HeaderMap) -> bool {
        let response = &mut self.response;
        let is_held = response.status().is_success()
            && conditional::is_conditional(request)
            && Validators::from(|name| response.headers().get(name)).are_held_by(request);
        if is_held {
            (*response.status_mut(), *response.body_mut()) =
                (StatusCode::NOT_MODIFIED, Body::empty());
            conditional::reduce_to_304(response.headers_mut());
        }
        is_held
    }
}

/// What a request has been given, before it is shaped.
pub enum Served {
    /// `withheld` are headers that were not stored, and go only to the client that fetched them.
    Entry {
        entry: Arc<Entry>,
        outcome: Outcome,
        withheld: Vec<Header>,
    },
    Answer(Answer),
}

impl Served {
    pub fn entry(entry: Arc<Entry>, outcome: Outcome) -> Self {
        Self::Entry { entry, outcome, withheld: Vec::new() }
    }
}

pub struct Failure {
    pub error: Error,
    /// The origin's own error, if this client may see it.
    pub response: Option<Box<Served>>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, response: None }
    }
}

/// Why an entry cannot be sent as things stand.
#[derive(Clone, Copy)]
pub enum Lacks {
    /// The client's favourite, which has not been made yet.
    Coding(Coding),
    /// The client accepts no coding that the body has or can be given.
    AnyCoding,
    /// The client sends a range of bytes to an API that answers with ranges of its own.
    Range,
}

pub fn from_entry(
    entry: &Entry,
    request: &CacheRequest,
    outcome: Outcome,
    now: Millis,
) -> Result<Answer, Lacks> {
    shape(entry, request, outcome, now, false)
}

/// The same, but with the stored coding if the client's favourite has not been made.
pub fn as_it_stands(
    entry: &Entry,
    request: &CacheRequest,
    outcome: Outcome,
    now: Millis,
) -> Option<Answer> {
    shape(entry, request, outcome, now, true).ok()
}

fn shape(
    entry: &Entry,
    request: &CacheRequest,
    outcome: Outcome,
    now: Millis,
    settles: bool,
) -> Result<Answer, Lacks> {
    let wants = Wants::of(&request.headers);
    let range = match wants.range
        && entry.envelope.status == StatusCode::OK
        && request.method == Method::GET
    {
        true => range::of_bytes(&request.headers),
        false => None,
    };
    if range.is_some() && entry.envelope.header(&header::CONTENT_RANGE).is_some() {
        return Err(Lacks::Range);
    }
    // Offsets are of use to a client only in the plain body.
    let accepted = wants.coding.then(|| Accepted::by(&request.headers));
    let (coding, body) = choose_coding(entry, accepted, range.is_some(), settles)?;
    let body = request.route.endpoint.budget.lend(body);
    let mut answer = answer_with(entry, coding, Body::Whole(body), outcome, now);
    if wants.conditions && answer.meet_conditions(&request.headers) {
        return Ok(answer);
    }
    let response = &mut answer.response;
    if let Some(range) = range
        && Validators::from(|name| response.headers().get(name)).allow_range_for(&request.headers)
    {
        cut_to_range(range, response);
    }
    Ok(answer)
}

/// For a body that is still arriving, with its size if that is known.
pub fn from_head(
    head: &Entry,
    request: &CacheRequest,
    outcome: Outcome,
    (body, size): (Body, Option<u64>),
    now: Millis,
) -> Answer {
    let mut answer = answer_with(head, head.coding, body, outcome, now);
    if let Some(size) = size {
        answer.response.headers_mut().insert(header::CONTENT_LENGTH, size.into());
    }
    answer.meet_conditions(&request.headers);
    answer
}

/// Whether a client can read an entry's body in the coding that it came in.
pub fn takes_as_stored(entry: &Entry, request: &CacheRequest) -> bool {
    entry.coding.is_none_or(|stored| {
        stored == Coding::Identity || Accepted::by(&request.headers).allows(stored)
    })
}

fn answer_with(
    entry: &Entry,
    coding: Option<Coding>,
    body: Body,
    outcome: Outcome,
    now: Millis,
) -> Answer {
    let age = (now - entry.born).max(0) / time::SECOND;
    let headers = headers_of(entry, coding, age, &outcome);
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (entry.envelope.status, headers);
    Answer { response, outcome, not_found: entry.envelope.terms.meaning == Meaning::NotFound }
}

fn headers_of(entry: &Entry, coding: Option<Coding>, age: i64, outcome: &Outcome) -> HeaderMap {
    let stored = &entry.envelope.headers;
    // Room for `Age`, `Cache-Status` and one more.
    let mut headers = HeaderMap::with_capacity(stored.len() + 3);
    for (name, value) in stored {
        headers.append(name, value.clone());
    }
    if let Some(coding) = coding.filter(|&coding| Some(coding) != entry.coding) {
        relabel(&mut headers, coding);
    }
    headers.append(header::AGE, age.into());
    headers.append(CACHE_STATUS, outcome.cache_status());
    headers
}

/// Found in one pass, which for a usual request is quicker than four look-ups.
#[derive(Default)]
struct Wants {
    coding: bool,
    conditions: bool,
    range: bool,
}

impl Wants {
    fn of(request: &HeaderMap) -> Self {
        let mut wants = Self::default();
        for name in request.keys() {
            wants.coding |= name == header::ACCEPT_ENCODING;
            wants.conditions |= name == header::IF_NONE_MATCH || name == header::IF_MODIFIED_SINCE;
            wants.range |= name == header::RANGE;
        }
        wants
    }
}

/// If it `settles`, a coding that has not been made counts as one that cannot be.
fn choose_coding(
    entry: &Entry,
    accepted: Option<Accepted>,
    wants_plain: bool,
    settles: bool,
) -> Result<(Option<Coding>, &Bytes), Lacks> {
    let Some(stored) = entry.coding else { return Ok((None, &entry.envelope.body)) };
    let best = match accepted {
        Some(accepted) if !wants_plain => accepted.best(stored),
        _ => Coding::Identity,
    };
    match entry.body_in(best) {
        Some(Some(body)) => Ok((Some(best), body)),
        None if !settles => Err(Lacks::Coding(best)),
        _ if stored == Coding::Identity || accepted.is_some_and(|it| it.allows(stored)) => {
            Ok((Some(stored), &entry.envelope.body))
        }
        _ => Err(Lacks::AnyCoding),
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

fn cut_to_range(range: &HeaderValue, response: &mut Response) {
    let Body::Whole(whole) = response.body() else { return };
    let size = whole.len();
    let (status, body, part) = match range::slice(range.as_bytes(), size) {
        Slice::Whole => return,
        Slice::Part(part) => {
            let text = format!("{}-{}", part.start, part.end - 1);
            (StatusCode::PARTIAL_CONTENT, whole.slice(part), text)
        }
        Slice::Unsatisfiable => {
            // The entry's lifetime must not let a cache downstream keep this in its place.
            fields::remove_where(response.headers_mut(), |name| name != CACHE_STATUS);
            (StatusCode::RANGE_NOT_SATISFIABLE, Bytes::new(), "*".into())
        }
    };
    let value = HeaderValue::try_from(format!("bytes {part}/{size}"));
    response
        .headers_mut()
        .insert(header::CONTENT_RANGE, value.expect("numbers are valid in a header"));
    (*response.status_mut(), *response.body_mut()) = (status, Body::Whole(body));
}
