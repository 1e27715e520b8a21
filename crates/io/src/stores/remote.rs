//! Makes a store for an S3 bucket or a web server when a URL first names it.

use std::sync::Arc;
use std::time::Duration;

use datafusion::common::{Result, plan_err};
use datafusion::execution::object_store::{DefaultObjectStoreRegistry, ObjectStoreRegistry};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::http::HttpBuilder;
use object_store::{ClientConfigKey, ClientOptions, ObjectStore, RetryConfig};
use url::{Position, Url};

/// For one request with its whole body. A download that runs out of it is taken up where it stopped.
const TIMEOUT: Duration = Duration::from_secs(3600);

/// A variable that says where credentials come from. Without one, requests are not signed.
const CREDENTIALS: [&str; 6] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_METADATA_ENDPOINT",
    "AWS_SKIP_SIGNATURE",
];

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
                "s3" | "s3a" => bucket(url)?,
                "http" | "https" => web(&url[..Position::BeforePath])?,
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

/// The default would try an absent server for minutes.
fn retries() -> RetryConfig {
    RetryConfig {
        max_retries: 4,
        ..RetryConfig::default()
    }
}

fn bucket(url: &Url) -> Result<Arc<dyn ObjectStore>> {
    let mut builder = AmazonS3Builder::from_env()
        .with_bucket_name(url.host_str().unwrap_or_default())
        .with_retry(retries());
    let is_set = |variable: &str| std::env::var_os(variable).is_some();
    if !CREDENTIALS.into_iter().any(is_set) {
        builder = builder.with_skip_signature(true);
    }
    if !is_set("AWS_TIMEOUT") {
        builder = builder.with_config(
            Key::Client(ClientConfigKey::Timeout),
            format!("{}s", TIMEOUT.as_secs()),
        );
    }
    // Only an endpoint that the user has given can be plain HTTP.
    Ok(Arc::new(builder.with_allow_http(true).build()?))
}

/// The files below `url`.
pub(super) fn web(url: &str) -> Result<Arc<dyn ObjectStore>> {
    let client = ClientOptions::new()
        .with_allow_http(true)
        .with_timeout(TIMEOUT);
    let builder = HttpBuilder::new().with_url(url).with_retry(retries());
    Ok(Arc::new(builder.with_client_options(client).build()?))
}
