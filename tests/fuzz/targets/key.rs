//! The key holds exactly the URL that the origin is asked for.
#![no_main]

use levee::model::Key;
use levee::policy::location::{self, Mapping};
use levee::policy::pattern::Patterns;
use levee::policy::url::{QueryRules, UserUrl, join, normal_path, path_forms, purge_form};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let members = [url::Url::parse("http://origin/base").unwrap()];
    let mapping = Mapping { members: (&members[0], &members), strip_prefix: "/v1" };
    assert!(mapping.for_clients(text).is_none_or(|public| public.starts_with("/v1")));
    location::on_same_site("a.example", "/a", text);
    assert!(!location::without_parameter(text, "k").contains("?k="));

    let Ok(typed) = UserUrl::parse(text) else { return };
    let (spelled, normal) = path_forms(&typed.path);
    assert_eq!(normal_path(&normal), normal);
    assert_eq!(purge_form(&spelled), purge_form(&normal));
    let rules = QueryRules { ignored: Patterns::new(vec!["u*".into()]), sort: true };
    let url = join(&spelled, typed.query.as_deref().and_then(|query| rules.apply(query)).as_deref());
    let whole = Mapping { strip_prefix: "", ..mapping };
    assert_eq!(whole.at_origin(&url), format!("/base{url}"));
    let site = typed.authority.unwrap_or_default();
    let key = Key::new(1, &site, &[&url], None);
    assert_eq!((key.parts().site, key.parts().url), (site.as_str(), url.as_str()));
});
