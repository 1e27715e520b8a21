//! Makes a store for an S3 bucket or a web server when a URL first names it.
//!
//! | Module | Job |
//! |---|---|
//! | `transport` | Time limits and retries, below `object_store` |
//! | `bucket`, `keys` | A bucket's store, its region, and the keys that `object_store` cannot list |
//! | `profile`, `credentials` | `~/.aws`, and the sources of credentials that `object_store` lacks |
//! | `web` | A web server's store, and whole downloads |

mod bucket;
mod credentials;
mod keys;
mod profile;
mod transport;
pub(crate) mod web;

use std::sync::Arc;

use datafusion::common::{Result, plan_err};
use datafusion::execution::object_store::{DefaultObjectStoreRegistry, ObjectStoreRegistry};
use object_store::ObjectStore;
use url::{Position, Url};

pub(crate) use keys::{has_odd_key, real_key};

/// DataFusion's registry of stores, which also makes those for `s3://`, `http://` and `https://` on first use.
#[derive(Debug, Default)]
pub struct StoreRegistry(DefaultObjectStoreRegistry);

impl ObjectStoreRegistry for StoreRegistry {
    fn register_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        self.0.register_store(url, store)
    }

    fn deregister_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        self.0.deregister_store(url)
    }

    fn get_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        self.0.get_store(url).or_else(|_| {
            let store = match url.scheme() {
                "s3" | "s3a" => bucket::store(url.host_str().unwrap_or_default())?,
                "http" | "https" => web::store(&url[..Position::BeforePath])?,
                other => {
                    return plan_err!(
                        "{other}:// is not supported, but s3://, https:// and http:// are"
                    );
                }
            };
            self.0.register_store(url, store.clone());
            Ok(store)
        })
    }
}

/// An environment variable, unless it is empty.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
