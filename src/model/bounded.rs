//! For serde's `deserialize_with`: collections that are refused as soon as they have over `LIMIT`
//! items, before the rest of them takes any memory.

use std::marker::PhantomData;

use serde::de::{DeserializeOwned, Deserializer, MapAccess, SeqAccess, Visitor};

pub fn list<'de, const LIMIT: usize, D: Deserializer<'de>, T: DeserializeOwned>(
    source: D,
) -> Result<Vec<T>, D::Error> {
    struct List<const LIMIT: usize, T>(PhantomData<T>);

    impl<'de, const LIMIT: usize, T: DeserializeOwned> Visitor<'de> for List<LIMIT, T> {
        type Value = Vec<T>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            formatter.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
            collect(LIMIT, || items.next_element())
        }
    }

    source.deserialize_seq(List::<LIMIT, T>(PhantomData))
}

pub fn pairs<'de, const LIMIT: usize, D: Deserializer<'de>>(
    source: D,
) -> Result<Vec<(String, String)>, D::Error> {
    struct Table<const LIMIT: usize>;

    impl<'de, const LIMIT: usize> Visitor<'de> for Table<LIMIT> {
        type Value = Vec<(String, String)>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            formatter.write_str("an object of names and values")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut pairs: A) -> Result<Self::Value, A::Error> {
            collect(LIMIT, || pairs.next_entry())
        }
    }

    source.deserialize_map(Table::<LIMIT>)
}

fn collect<T, E: serde::de::Error>(
    limit: usize,
    mut next: impl FnMut() -> Result<Option<T>, E>,
) -> Result<Vec<T>, E> {
    let mut items = Vec::new();
    while let Some(item) = next()? {
        if items.len() == limit {
            return Err(E::custom(format!(
                "has more items than the limit of {limit}; split the call"
            )));
        }
        items.push(item);
    }
    Ok(items)
}
