//! Random writes, purges and reads on a fleet, checked against the promise that a purge is final.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::support::*;

const KEYS: usize = 6;

/// An origin of versioned keys, and for each key the least version that a new read may see.
#[derive(Default)]
pub struct World {
    versions: [AtomicU64; KEYS],
    floors: [AtomicU64; KEYS],
}

impl World {
    /// A slow origin that reads its data first, and uses stale windows, 304s and errors.
    pub async fn origin(self: &Arc<Self>) -> Origin {
        let world = self.clone();
        Origin::start(move |seen| {
            let key: usize = seen.target.rsplit('/').next().unwrap().parse().unwrap();
            if seen.method == "PUT" {
                return Reply::status(200, world.versions[key].fetch_add(1, SeqCst) + 1);
            }
            let mut random = fastrand::Rng::with_seed(seen.number as u64);
            let version = world.versions[key].load(SeqCst);
            let tag = format!("\"{version}\"");
            let reply = match random.u8(..20) {
                0 => return Reply::status(500, "").slowly(5),
                _ if seen.header("if-none-match") == tag => Reply::status(304, ""),
                _ => Reply::status(200, format!("{key} {version}"))
                    .header("surrogate-key", &format!("key-{key}")),
            };
            let directives = [
                "max-age=600",
                "max-age=600",
                "max-age=0, stale-while-revalidate=600",
                "max-age=0, stale-if-error=600",
            ];
            reply
                .header("cache-control", directives[random.usize(..4)])
                .header("etag", &tag)
                .slowly(random.u64(..30))
        })
        .await
    }

    /// Gives the status. A 200 must be this key's body, and no older than a finished purge.
    pub async fn read(&self, node: &Levee, key: usize) -> u16 {
        let floor = self.floors[key].load(SeqCst);
        let got = node.get(&format!("/group{}/{key}", key % 2)).await;
        if got.status == 200 {
            let (named, version) = got.text().split_once(' ').unwrap();
            assert_eq!(named, key.to_string(), "another key's body");
            assert!(
                version.parse::<u64>().unwrap() >= floor,
                "version {version} after {floor} was purged: {}",
                got.cache()
            );
        }
        got.status
    }

    /// Changes a key behind the gateway's back, and purges it. Gives the purge's status.
    pub async fn change_and_purge(&self, node: &Levee, key: usize, kind: usize) -> u16 {
        let version = self.versions[key].fetch_add(1, SeqCst) + 1;
        let selection = match kind % 6 {
            0 | 1 => json!({ "urls": [format!("/group{}/{key}", key % 2)] }),
            2 => json!({ "prefixes": [format!("/group{}", key % 2)] }),
            3 => json!({ "tags": [format!("key-{key}")] }),
            4 => json!({ "routes": ["api"] }),
            _ => json!({ "all": true }),
        };
        let status = node.try_purge(selection).await.status;
        self.floors[key].fetch_max(if status == 200 { version } else { 0 }, SeqCst);
        status
    }

    async fn write(&self, node: &Levee, key: usize) {
        let got = node.request("PUT", &format!("/group{}/{key}", key % 2)).await;
        self.floors[key].fetch_max(got.text().parse().unwrap(), SeqCst);
    }

    pub fn random_key(random: &mut fastrand::Rng) -> usize {
        random.usize(..KEYS)
    }
}

async fn run_history(nodes: &[Levee], world: &World) {
    let actor = async |seed: u64| {
        let (mut random, mut served) = (fastrand::Rng::with_seed(seed), 0);
        for _ in 0..150 {
            let (node, key) = (&nodes[random.usize(..nodes.len())], World::random_key(&mut random));
            match random.u8(..20) {
                0 => world.write(node, key).await,
                1 | 2 => _ = world.change_and_purge(node, key, random.usize(..)).await,
                3 => {
                    _ = node
                        .try_purge(json!({ "tags": [format!("key-{key}")], "soft": true }))
                        .await
                }
                _ => served += usize::from(world.read(node, key).await == 200),
            }
        }
        served
    };
    let served: usize = join_all((0..16).map(actor)).await.into_iter().sum();
    assert!(served > 1000, "only {served} reads were checked");
}

#[tokio::test(flavor = "multi_thread")]
async fn no_read_after_a_purge_sees_an_older_version_on_three_nodes() {
    let world = Arc::<World>::default();
    let (origin, redis) = (world.origin().await, Redis::start().await);
    run_history(&Setup::new(&origin).redis(&redis).fleet::<3>().await, &world).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_read_after_a_purge_sees_an_older_version_without_redis() {
    let world = Arc::<World>::default();
    let origin = world.origin().await;
    run_history(&[Setup::new(&origin).start().await], &world).await;
}
