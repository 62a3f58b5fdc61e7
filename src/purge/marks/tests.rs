use super::*;
use proptest::prelude::*;

fn subject<'a>(site: &'a str, url: &'a str, tags: &'a [Bytes]) -> Subject<'a> {
    let key = KeyParts { site, url, caller: &[] };
    Subject {
        route: mark::route("api"),
        origin: mark::origin("api"),
        url: mark::url(url),
        key,
        tags,
    }
}

fn hard(target: Target) -> [Event; 1] {
    [Event::Purge { target, soft: false }]
}

fn at(position: u64) -> Stamp {
    Stamp { epoch: 1, position }
}

fn covers(target: Target, subject: &Subject) -> bool {
    let marks = Marks::default();
    marks.apply_here(&hard(target));
    assert_eq!(marks.since(marks.tick(), subject), Purged::No);
    marks.since(0, subject) == Purged::Yes
}

#[test]
fn a_prefix_covers_whole_segments() {
    for prefix in ["/users/1", "/users/1/"] {
        let covered = |url| covers(Target::prefix(None, prefix), &subject("", url, &[]));
        assert!(["/users/1", "/users/1?x", "/users/1/", "/users/1/posts"].into_iter().all(covered));
        assert!(!["/users/10", "/users", "/x?/users/1"].into_iter().any(covered));
    }
    assert!(covers(Target::prefix(None, "/"), &subject("", "/a/b", &[])));
}

#[test]
fn each_target_covers_what_it_names_and_no_more() {
    let tags = [Bytes::from("t")];
    let entry = subject("a.example https", "/x", &tags);
    let site = Some("a.example");
    let covering = [Target::url(None, "/x"), Target::url(site, "/x"), Target::prefix(site, "/")];
    for target in covering.into_iter().chain([
        Target::tag(b"t"),
        Target::group("api", site, b"t"),
        Target::route("api"),
    ]) {
        assert!(covers(target, &entry), "{target:?}");
    }
    let others =
        [Target::url(None, "/x?"), Target::url(Some("b.example"), "/x"), Target::tag(b"T")];
    for target in others.into_iter().chain([
        Target::tag(b"/x"),
        Target::group("other", None, b"t"),
        Target::route("t"),
    ]) {
        assert!(!covers(target, &entry), "{target:?}");
    }
}

#[test]
fn a_gap_empties_l1_but_spares_l2_entries_newer_than_the_last_wide_purge() {
    let marks = Marks::default();
    let entry = subject("", "/x", &[]);
    let before = marks.tick();
    marks.restart(at(500), 40);
    assert_eq!(marks.since(before, &entry), Purged::Yes);
    assert_eq!(marks.since_stamp(at(39), &entry), Purged::Yes);
    assert_eq!(marks.since_stamp(at(40), &entry), Purged::No);
}

#[test]
fn a_new_epoch_keeps_l1_and_distrusts_l2() {
    let marks = Marks::default();
    let entry = subject("", "/x", &[]);
    marks.restart(at(0), 0);
    let before = marks.now();
    marks.restart(Stamp { epoch: 2, position: 0 }, 0);
    assert_eq!(marks.since(before.tick, &entry), Purged::No);
    assert_eq!(marks.since_stamp(before.stamp, &entry), Purged::Yes);
}

proptest! {
    #![proptest_config(crate::seeded())]

    /// Each step purges a tag or a URL through the log or here alone, or forgets marks.
    #[test]
    fn no_purge_is_ever_missed(steps in prop::collection::vec((0..6u8, 0..3usize), 1..150)) {
        let marks = Marks::default();
        marks.restart(at(0), 0);
        let (urls, tags) = (["/a", "/b", "/c"], ["a", "b", "c"].map(Bytes::from));
        let mut fetches: Vec<(Moment, usize, bool, bool)> = Vec::new();
        let mut forgot = false;
        for (kind, which) in steps {
            fetches.extend((0..3).map(|key| (marks.now(), key, false, false)));
            let by_tag = kind % 2 == 0;
            let target = if by_tag { Target::tag(&tags[which]) } else { Target::url(None, urls[which]) };
            match kind {
                0..3 => marks.apply(at(marks.now().stamp.position + 1 + which as u64), &hard(target)),
                3..5 => marks.apply_here(&hard(target)),
                _ => {
                    marks.forget(marks.tick(), marks.tick());
                    forgot = true;
                    continue;
                }
            }
            for (_, _, purged, tagged) in fetches.iter_mut().filter(|fetch| fetch.1 == which) {
                (*purged, *tagged) = (true, *tagged || by_tag);
            }
        }
        for (began, key, purged, tagged) in fetches {
            let entry = subject("", urls[key], &tags[key..=key]);
            let in_l1 = marks.since(began.tick, &entry) == Purged::Yes;
            prop_assert!(in_l1 == purged || (in_l1 && forgot));
            prop_assert!(!tagged || marks.since_stamp(began.stamp, &entry) == Purged::Yes);
        }
    }
}
