//! Telling credentials by their names: in requests, responses, queries and cookies.
//!
//! Nothing marks a credential as one, so these are guesses. Each errs toward "yes", since that
//! costs a miss and the other mistake gives one caller another's data.

/// A request header whose name contains one of these says who the caller is.
#[rustfmt::skip]
const CALLER_WORDS: [&str; 15] = [
    "auth", "cookie", "token", "key", "secret", "session", "jwt", "cert", "user", "passw",
    "credential", "signature", "principal", "oidc", "email",
];

/// A "token" beside one of these is a place in a list, or a count.
const PAGING_WORDS: [&str; 9] =
    ["page", "paging", "pagination", "next", "prev", "continuation", "cursor", "skip", "limit"];

fn has_any(name: &str, words: &[&str]) -> bool {
    words.iter().any(|word| name.contains(word))
}

/// Whether a request header says who the caller is. `name` is in lower case.
pub fn names_a_caller(name: &str) -> bool {
    has_any(name, &CALLER_WORDS) && !is_harmless(name)
}

/// Whether a request header says who the caller is, or whom they belong to.
pub fn in_request(name: &str) -> bool {
    names_a_caller(name) || name.contains("tenant")
}

/// Whether a response header hands its client a credential, as `Set-Cookie` does.
pub fn in_response(name: &str) -> bool {
    const WORDS: [&str; 9] =
        ["session", "csrf", "xsrf", "jwt", "secret", "passw", "credential", "apikey", "api-key"];
    let is_usual = matches!(
        name,
        "date"
            | "etag"
            | "server"
            | "vary"
            | "via"
            | "cache-control"
            | "last-modified"
            | "accept-ranges"
    );
    if is_usual || name.starts_with("content-") || name.starts_with("access-control-") {
        return false;
    }
    has_any(name, &WORDS)
        || name.contains("token") && !has_any(name, &PAGING_WORDS)
        || name.split(['-', '_']).any(|word| matches!(word, "auth" | "authorization" | "bearer"))
        || matches!(name, "authentication" | "authentication-info" | "set-cookie2")
}

/// Whether a response header names the one request that it answers.
pub fn is_request_id(name: &str) -> bool {
    const ENDINGS: [&str; 6] =
        ["request-id", "requestid", "correlation-id", "correlationid", "trace-id", "traceid"];
    ENDINGS.iter().any(|ending| name.ends_with(ending))
        || matches!(name, "traceparent" | "traceresponse" | "x-cloud-trace-context" | "x-b3-spanid")
}

/// Whether a query parameter is a credential. Every request with a query pays for this.
pub fn in_query(name: &str, value: &str) -> bool {
    #[rustfmt::skip]
    const ENDINGS: [&str; 14] = [
        "apikey", "api_key", "api-key", "accesskey", "access_key", "secret", "secret_key",
        "password", "signature", "credential", "jwt", "authorization", "sessionid", "session_id",
    ];
    /// These also name ordinary things, whose values are shorter than a secret is.
    const AMBIGUOUS: [&str; 6] = ["key", "sig", "auth", "appid", "session", "subscription-key"];
    let ends_with = |ending: &str| {
        let start = name.len().checked_sub(ending.len());
        start.is_some_and(|start| name.as_bytes()[start..].eq_ignore_ascii_case(ending.as_bytes()))
    };
    if ends_with("token") {
        return value.len() > 5 && !has_any(&name.to_ascii_lowercase(), &PAGING_WORDS);
    }
    !value.is_empty() && ENDINGS.into_iter().any(ends_with)
        || value.len() >= 16 && AMBIGUOUS.iter().any(|known| name.eq_ignore_ascii_case(known))
}

/// The words in a cookie's name that suggest a sign-in.
pub fn session_words(cookie: &str) -> impl Iterator<Item = &'static str> {
    #[rustfmt::skip]
    const WORDS: [&str; 12] = [
        "sess", "auth", "token", "jwt", "csrf", "xsrf", "login", "logged", "remember", "identity",
        "_sid", ".sid",
    ];
    let cookie = cookie.to_ascii_lowercase();
    WORDS.into_iter().filter(move |word| cookie.contains(word))
}

/// Standard headers, and those of browsers, tools, tracing and load balancers. An origin whose
/// response depends on one of these must say so with `Vary`.
#[rustfmt::skip]
pub fn is_harmless(name: &str) -> bool {
    matches!(name,
        "host" | "accept" | "accept-charset" | "accept-encoding" | "accept-language"
        | "user-agent" | "cache-control" | "pragma" | "content-length" | "content-type" | "date"
        | "expect" | "if-match" | "if-modified-since" | "if-none-match" | "if-range"
        | "if-unmodified-since" | "max-forwards" | "range" | "via"
        // Browsers.
        | "origin" | "referer" | "dnt" | "priority" | "purpose" | "save-data" | "device-memory"
        | "downlink" | "ect" | "rtt" | "upgrade-insecure-requests" | "x-requested-with"
        // Tools and client libraries, which give each request a random value.
        | "postman-token" | "idempotency-key" | "x-idempotency-key"
        // Tracing.
        | "traceparent" | "tracestate" | "baggage" | "b3" | "request-id" | "request-context"
        | "x-request-id" | "x-correlation-id" | "x-amzn-trace-id" | "x-cloud-trace-context"
        | "sentry-trace" | "uber-trace-id" | "newrelic" | "x-ot-span-context" | "x-request-start"
        // Load balancers and CDNs.
        | "x-forwarded-for" | "x-original-forwarded-for" | "x-real-ip" | "true-client-ip" | "cdn-loop"
        | "cf-connecting-ip" | "cf-ipcountry" | "cf-ray" | "cf-visitor" | "x-amz-cf-id"
        | "x-azure-ref" | "x-varnish" | "x-kong-request-id" | "x-envoy-attempt-count"
        | "x-envoy-decorator-operation" | "x-envoy-expected-rq-timeout-ms"
        | "x-envoy-external-address" | "x-envoy-internal"
    ) || ["sec-", "x-b3-", "x-datadog-"].iter().any(|prefix| name.starts_with(prefix))
        || super::forwarding::is_client_view(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_response_credential_is_told_from_paging_cors_and_challenges() {
        for name in ["authorization", "x-auth-token", "x-csrftoken", "mcp-session-id", "x-auth"] {
            assert!(in_response(name), "{name}");
        }
        for name in [
            "x-next-page-token",
            "x-ms-continuationtoken",
            "x-ratelimit-remaining-tokens",
            "access-control-allow-credentials",
            "www-authenticate",
            "surrogate-key",
            "x-author",
        ] {
            assert!(!in_response(name), "{name}");
        }
    }

    #[test]
    fn a_query_credential_is_told_from_paging_and_short_keys() {
        let long = "0123456789abcdef";
        for (name, value) in [("apiKey", "k"), ("access_token", "s3cret"), ("key", long)] {
            assert!(in_query(name, value), "{name}");
        }
        for (name, value) in
            [("pageToken", long), ("key", "colour"), ("token", "ETH"), ("keyword", long)]
        {
            assert!(!in_query(name, value), "{name}");
        }
    }
}
