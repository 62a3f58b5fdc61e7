//! The key holds exactly the URL that the origin is asked for.
#![no_main]

use levee::model::Key;
use levee::policy::location::{self, Mapping};
use levee::policy::pattern::Patterns;
use levee::policy::url::{QueryRules, UserUrl, normal_path};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let members = [url::Url::parse("http://origin/base").unwrap()];
    let mapping = Mapping { members: (&members[0], &members), strip_prefix: "/v1" };
    assert!(mapping.for_clients(text).is_none_or(|public| public.starts_with("/v1")));
    location::on_same_site("a.example", "/a", text);
    assert!(!location::without_parameter(text, "k").contains("?k="));

    let Ok(typed) = UserUrl::parse(text) else { return };
    assert_eq!(normal_path(&typed.path), typed.path);
    let rules = QueryRules { ignored: Patterns::new(vec!["u*".into()]), sort: true };
    let url = rules.url(&typed.path, typed.query.as_deref());
    let sent = mapping.at_origin(&url, members[0].clone());
    assert_eq!(&sent.as_str()["http://origin/base".len()..], levee::policy::url::strip_segments(&url, "/v1").unwrap_or(&url));
    let site = typed.authority.unwrap_or_default();
    let key = Key::new(1, &site, &[&url], None);
    assert_eq!((key.parts().site, key.parts().url), (site.as_str(), url.as_str()));
});
