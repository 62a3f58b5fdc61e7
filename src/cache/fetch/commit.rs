//! The one place where a response becomes an entry.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, header};
use smallvec::SmallVec;

use super::input::Fetch;
use super::storability::Storable;
use crate::cache::l1::{Entry, Placing};
use crate::model::time::Millis;
use crate::model::{Envelope, Header};
use crate::origin::OriginResponse;
use crate::policy::coding::{self, Coding};
use crate::policy::{credentials, fields};

/// A response, with a 304 folded into the copy that it confirms.
pub struct Fetched {
    pub response: OriginResponse,
    pub confirmed: Option<Arc<Entry>>,
    /// When the fetch joined the origin's queue.
    pub started: Millis,
}

impl Fetched {
    /// Call it once the body has been buffered to its end.
    pub fn whole_body(&mut self) -> Bytes {
        match &self.confirmed {
            Some(confirmed) => confirmed.envelope.body.clone(),
            None => self.response.body.take_buffer().freeze(),
        }
    }
}

pub struct Made {
    pub entry: Entry,
    /// The headers that were left out, for the request that the response was made for.
    pub withheld: Vec<Header>,
}

/// `body` is nothing if it is still to come. `took` is the time since the fetch joined the
/// origin's queue.
pub fn make_entry(
    fetch: &Fetch,
    response: &mut OriginResponse,
    body: Option<Bytes>,
    storable: Storable,
    took: Millis,
) -> Made {
    let (request, head) = (&*fetch.request, &mut response.head);
    let size = body.as_ref().map_or(usize::MAX, Bytes::len);
    let recodable = is_recodable(&head.headers, size, request.route.settings.compress);
    if recodable && !fields::lists(&head.headers, header::VARY, "accept-encoding") {
        add_to_vary(&mut head.headers);
    }
    let (mut kept, mut withheld) = (SmallVec::<[_; 16]>::new(), Vec::new());
    for (name, value) in &head.headers {
        if is_withheld(name, &storable) {
            withheld.push((name.clone(), value.clone()));
        } else if name != header::AGE && name != header::CONTENT_LENGTH {
            kept.push((name, value.as_bytes()));
        }
    }
    let kept = kept.iter().map(|&(name, value)| (name.clone(), value));
    let (key, headers) = Envelope::own_head(request.key.as_bytes(), kept)
        .expect("these were valid headers a moment ago");
    let envelope = Envelope {
        key,
        vary: storable.vary,
        variant: storable.variant,
        negotiated: storable.negotiated,
        place: storable.place,
        status: head.status,
        headers,
        body: body.unwrap_or_default(),
        recodable,
        tags: storable.tags.into(),
        terms: storable.terms,
        took,
        credentialed: request.caller.has_credentials(),
        stamp: fetch.began.stamp,
    };
    let placing = Placing {
        id: fetch.id,
        arrived: response.arrived,
        // A purge may have been missed at any time since the origin was asked.
        obtained: response.sent,
        checked: fetch.began.tick,
        earlier: fetch.lookup.prior.as_deref(),
    };
    Made { entry: Entry::new(envelope, request, placing), withheld }
}

fn is_withheld(name: &HeaderName, storable: &Storable) -> bool {
    credentials::is_request_id(name.as_str()) || storable.unstored_fields.contains(name)
}

/// A coded body must be recodable for clients that lack its coding. A plain one only if it pays.
fn is_recodable(response: &HeaderMap, size: usize, compress: bool) -> bool {
    let is_compressible =
        || response.get(header::CONTENT_TYPE).is_some_and(coding::is_compressible);
    match coding::of_recodable(response) {
        Some(Coding::Identity) => compress && size >= coding::MIN_COMPRESSED && is_compressible(),
        coded => coded.is_some() && size > 0,
    }
}

/// On one line, since some clients read only the first.
fn add_to_vary(response: &mut HeaderMap) {
    const NAME: &str = "Accept-Encoding";
    let value = match response.contains_key(header::VARY) {
        false => Ok(HeaderValue::from_static(NAME)),
        true => {
            let names: Vec<_> =
                fields::members(response, header::VARY).chain([NAME.as_bytes()]).collect();
            HeaderValue::try_from(names.join(&b", "[..]))
        }
    };
    response.insert(header::VARY, value.expect("a list of valid values is valid"));
}
