//! Levee shows only as speed: generated clients use a generated API through two nodes, and each
//! answer must be one that the origin would have given that client, within the age allowed.

mod client;
mod site;
mod world;

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::support::*;
use client::{Client, Findings};
use world::World;

const RESOURCES: usize = 40;
const CLIENTS: usize = 20;
const ACTS: usize = 250;

async fn round(seed: u64) -> Findings {
    let random = &mut fastrand::Rng::with_seed(seed);
    let (world, redis) = (World::generate(RESOURCES, random), Redis::start().await);
    let served = world.clone();
    let origin = Origin::start(move |seen| served.reply(seen)).await;
    let routes = site::ROUTES.map(|(name, settings, ..)| {
        format!("[[routes]]\nname = \"{name}\"\npath = \"/{name}/{{*rest}}\"\norigin = \"api\"\n{settings}\n")
    });
    let setup = Setup::new(&origin).redis(&redis).route(&routes.concat());
    let nodes = [setup.spawn().await, setup.spawn().await];
    for node in &nodes {
        node.sees_nodes(2).await;
    }
    let findings = Mutex::default();
    let clients = (0..CLIENTS).map(|number| Client::generate(number, random));
    join_all(clients.map(async |mut client| {
        for _ in 0..ACTS {
            client.act(&world, &nodes, &findings).await;
        }
    }))
    .await;
    findings.into_inner()
}

#[tokio::test]
async fn every_answer_is_one_that_the_origin_would_have_given() {
    let ends = Instant::now() + Duration::from_secs(setting("LEVEE_CHAOS_SECONDS", 10));
    let (mut faults, mut reads, mut hits) = (std::collections::BTreeMap::new(), 0, 0);
    for seed in setting("LEVEE_CHAOS_SEED", 1).. {
        let findings = round(seed).await;
        (reads, hits) = (reads + findings.reads, hits + findings.hits);
        for ((quirk, difference), example) in findings.faults {
            faults
                .entry(format!("{quirk:?}: {difference}"))
                .or_insert(format!("seed {seed}: {example}"));
        }
        if Instant::now() > ends {
            break;
        }
    }
    println!("{reads} reads, of which {hits} were hits");
    let report: Vec<_> =
        faults.iter().map(|(kind, example)| format!("{kind}\n  {example}")).collect();
    assert!(report.is_empty(), "{} kinds of wrong answer:\n{}", report.len(), report.join("\n"));
    assert!(hits > reads / 50, "a gateway that stores nothing is transparent too");
}
