//! The store of an S3 bucket. It learns the bucket's region from the first answer that refuses another.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use async_trait::async_trait;
use datafusion::common::Result;
use http::header::AUTHORIZATION;
use http::{Method, StatusCode};
use manylane_common::lock;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsAuthorizer, AwsCredential};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService,
};
use object_store::{ClientOptions, CredentialProvider, ObjectStore};

use super::credentials;
use super::keys::{EMPTY_IN_URL, UNREACHABLE_IN_URL, mend_listing};
use super::profile::Profile;
use super::transport::{Transport, fatal};

const DEFAULT_REGION: &str = "us-east-1";

pub(super) fn store(name: &str) -> Result<Arc<dyn ObjectStore>> {
    let (transport, profile) = (Transport::from_env()?, Profile::read()?);
    let mut builder = AmazonS3Builder::new().with_client_options(Transport::options());
    // As `from_env` does, which starts from a limit of 30 s on each whole request.
    for (name, value) in std::env::vars_os().filter(|(_, value)| !value.is_empty()) {
        let name = name.to_string_lossy().to_lowercase();
        if let (true, Ok(key)) = (name.starts_with("aws_"), name.parse()) {
            builder = builder.with_config(key, value.to_string_lossy());
        }
    }
    for (key, setting) in [(Key::Region, "region"), (Key::Endpoint, "endpoint_url")] {
        if let (None, Some(value)) = (builder.get_config_value(&key), profile.get(setting)) {
            builder = builder.with_config(key, value);
        }
    }
    let region = builder.get_config_value(&Key::Region);
    let bucket = Arc::new(Bucket {
        assumed_region: region.unwrap_or(DEFAULT_REGION.to_owned()),
        own_region: Mutex::default(),
        credentials: OnceLock::new(),
    });
    let store = credentials::add(builder, &profile, transport)?
        .with_bucket_name(name)
        .with_retry(transport.retries())
        .with_http_connector(BucketConnector(transport, bucket.clone()))
        .build()?;
    let _ = bucket.credentials.set(Arc::downgrade(store.credentials()));
    Ok(Arc::new(store))
}

#[derive(Debug)]
struct Bucket {
    /// The one that the store signs for.
    assumed_region: String,
    /// Present once it is known to be another.
    own_region: Mutex<Option<String>>,
    /// They may have a client of this bucket's, so a strong reference would keep both alive for ever.
    credentials: OnceLock<Weak<dyn CredentialProvider<Credential = AwsCredential>>>,
}

#[derive(Debug)]
struct BucketConnector(Transport, Arc<Bucket>);

impl HttpConnector for BucketConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let inner = self.0.connect(options)?;
        Ok(HttpClient::new(BucketClient(inner, self.1.clone())))
    }
}

#[derive(Debug)]
struct BucketClient(HttpClient, Arc<Bucket>);

impl Bucket {
    /// `request` for the bucket's own region, and with its key as the bucket has it.
    async fn address(&self, mut request: HttpRequest) -> Result<HttpRequest, HttpError> {
        let (region, uri) = (lock(&self.own_region).clone(), request.uri().to_string());
        if uri.contains(UNREACHABLE_IN_URL) {
            return Err(fatal(
                "no URL can name a key with a control character, or with . or .. for a folder",
            ));
        } else if region.is_none() && !uri.contains(EMPTY_IN_URL) {
            return Ok(request);
        }
        let region = region.as_ref().unwrap_or(&self.assumed_region);
        let host = request.uri().host().unwrap_or_default();
        let domain = |region: &str| format!("s3.{region}.amazonaws.com");
        let own_host = host.replace(&domain(&self.assumed_region), &domain(region));
        let uri = uri.replacen(host, &own_host, 1).replace(EMPTY_IN_URL, "");
        *request.uri_mut() = uri.parse().map_err(fatal)?;
        let headers = request.headers_mut();
        // Only a request to S3 has such a digest. The others ask for credentials.
        if let Some(digest) = headers.get("x-amz-content-sha256").cloned()
            && let Some(provider) = self.credentials.get().and_then(Weak::upgrade)
            && headers.remove(AUTHORIZATION).is_some()
        {
            let credential = provider.get_credential().await.map_err(fatal)?;
            let digest = hex::decode(digest.as_bytes()).ok();
            AwsAuthorizer::new(&credential, "s3", region)
                .with_sign_payload(digest.is_some())
                .authorize(&mut request, digest.as_deref());
        }
        Ok(request)
    }

    /// Whether `answer` refuses a request that was made for the region `used`, and names another.
    fn learns_region(&self, answer: &HttpResponse, used: Option<&str>) -> bool {
        let is_name = |region: &&str| {
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
            !region.is_empty() && region.bytes().all(is_plain)
        };
        let named = answer.headers().get("x-amz-bucket-region");
        let named = named.and_then(|it| it.to_str().ok()).filter(is_name);
        let is_refusal = answer.status().is_redirection() || answer.status().is_client_error();
        let other = named.filter(|&it| is_refusal && it != used.unwrap_or(&self.assumed_region));
        other.is_some_and(|region| {
            *lock(&self.own_region) = Some(region.to_owned());
            true
        })
    }
}

#[async_trait]
impl HttpService for BucketClient {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let Self(client, bucket) = self;
        let used = lock(&bucket.own_region).clone();
        let mut answer = client
            .execute(bucket.address(request.clone()).await?)
            .await?;
        if bucket.learns_region(&answer, used.as_deref()) {
            answer = client
                .execute(bucket.address(request.clone()).await?)
                .await?;
        }
        let mut parameters = request.uri().query().unwrap_or_default().split('&');
        let is_listing =
            request.method() == Method::GET && parameters.any(|it| it == "list-type=2");
        if !is_listing || answer.status() != StatusCode::OK {
            return Ok(answer);
        }
        let (head, body) = answer.into_parts();
        let listing = mend_listing(&String::from_utf8_lossy(&body.bytes().await?));
        Ok(HttpResponse::from_parts(head, listing.into()))
    }
}
