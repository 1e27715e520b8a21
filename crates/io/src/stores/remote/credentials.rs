//! Chooses where a bucket's credentials come from, in the order of AWS's own tools. Without any, requests are not signed, and
//! an EC2 instance is asked for its role only on request, since elsewhere that takes seconds to fail.

use std::process::{Command, Stdio};
use std::sync::Arc;

use async_trait::async_trait;
use chrono::{DateTime, TimeDelta, Utc};
use datafusion::common::{
    Result, config_datafusion_err, config_err, exec_datafusion_err, exec_err,
};
use http::header::AUTHORIZATION;
use manylane_common::task::blocking;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};
use object_store::client::{HttpClient, HttpConnector, HttpRequest, HttpRequestBody};
use object_store::{CredentialProvider, StaticCredentialProvider};
use serde::Deserialize;
use tokio::sync::Mutex;
use url::{Host, Url};

use super::profile::Profile;
use super::transport::{Transport, root_cause};
use super::variable;

/// Credentials are fetched again so long before they expire.
const MARGIN: TimeDelta = TimeDelta::minutes(5);

/// The settings of a profile that only AWS's own tools can follow.
const SIGN_IN_SETTINGS: [&str; 4] = ["role_arn", "sso_session", "sso_start_url", "login_session"];

/// ECS and EKS serve credentials at these, without TLS.
const CONTAINER_HOSTS: [&str; 3] = ["169.254.170.2", "169.254.170.23", "[fd00:ec2::23]"];

pub(super) fn add(
    builder: AmazonS3Builder,
    profile: &Profile,
    transport: Transport,
) -> Result<AmazonS3Builder> {
    let has = |key| builder.get_config_value(&key).is_some();
    let skips = variable("AWS_SKIP_SIGNATURE").map(|text| text.to_lowercase());
    let source = if matches!(skips.as_deref(), Some("true" | "1" | "on" | "yes" | "y"))
        || has(Key::AccessKeyId)
        || has(Key::WebIdentityTokenFile) && has(Key::RoleArn)
    {
        return Ok(builder);
    } else if SIGN_IN_SETTINGS.iter().any(|it| profile.get(it).is_some()) {
        let export = "aws configure export-credentials --format process --profile";
        let words = export.split(' ').chain([&*profile.name]);
        Source::Program(words.map(str::to_owned).collect())
    } else if let Some(id) = profile.get("aws_access_key_id") {
        let keys = AwsCredential {
            key_id: id.to_owned(),
            secret_key: (profile.get("aws_secret_access_key").unwrap_or_default()).to_owned(),
            token: profile.get("aws_session_token").map(str::to_owned),
        };
        return Ok(builder.with_credentials(Arc::new(StaticCredentialProvider::new(keys))));
    } else if let Some(line) = profile.get("credential_process") {
        let words = shlex::split(line).filter(|words| !words.is_empty());
        Source::Program(words.ok_or_else(|| {
            config_datafusion_err!("credential_process has a quote that is not closed")
        })?)
    } else if has(Key::ContainerCredentialsRelativeUri) {
        return Ok(builder);
    } else if let Some(url) = variable("AWS_CONTAINER_CREDENTIALS_FULL_URI") {
        Source::Container(
            container_url(&url)?,
            transport.connect(&Transport::options())?,
        )
    } else {
        let asks_instance = skips.is_some() || has(Key::MetadataEndpoint);
        return Ok(builder.with_skip_signature(!asks_instance));
    };
    let known = Mutex::default();
    Ok(builder.with_credentials(Arc::new(ExpiringCredentials { source, known })))
}

/// A token must not cross a network in plain text.
fn container_url(text: &str) -> Result<Url> {
    let is_safe = |url: &Url| match url.host() {
        _ if url.scheme() == "https" => true,
        _ if CONTAINER_HOSTS.contains(&url.host_str().unwrap_or_default()) => true,
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    };
    match Url::parse(text).ok().filter(is_safe) {
        Some(url) => Ok(url),
        None => config_err!(
            "AWS_CONTAINER_CREDENTIALS_FULL_URI must be https://, or on this machine or its container's host"
        ),
    }
}

#[derive(Debug)]
enum Source {
    /// With its arguments.
    Program(Vec<String>),
    Container(Url, HttpClient),
}

/// What either source gives.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    access_key_id: String,
    secret_access_key: String,
    #[serde(alias = "Token")]
    session_token: Option<String>,
    expiration: Option<String>,
}

impl Source {
    async fn ask(&self) -> Result<Answer> {
        let json = match self {
            Self::Program(words) => {
                let words = words.clone();
                blocking(move || run(&words)).await?
            }
            Self::Container(url, client) => fetch(url, client).await?,
        };
        // The parser's own message might quote a secret.
        serde_json::from_slice(&json)
            .map_err(|_| exec_datafusion_err!("the answer has no AccessKeyId and SecretAccessKey"))
    }
}

fn run(words: &[String]) -> Result<Vec<u8>> {
    let (program, mut command) = (&words[0], Command::new(&words[0]));
    match command.args(&words[1..]).stdin(Stdio::null()).output() {
        Ok(ended) if ended.status.success() => Ok(ended.stdout),
        Ok(ended) => exec_err!(
            "{program} has failed: {}",
            String::from_utf8_lossy(&ended.stderr).trim()
        ),
        Err(error) => exec_err!("the profile in ~/.aws needs the program {program}: {error}"),
    }
}

async fn fetch(url: &Url, client: &HttpClient) -> Result<Vec<u8>> {
    let failed = |error: &(dyn std::error::Error + 'static)| {
        exec_datafusion_err!(
            "AWS_CONTAINER_CREDENTIALS_FULL_URI has failed: {}",
            root_cause(error)
        )
    };
    let token = match variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE") {
        Some(path) => Some(std::fs::read_to_string(path).map_err(|error| failed(&error))?),
        None => variable("AWS_CONTAINER_AUTHORIZATION_TOKEN"),
    };
    let request = (token.iter()).fold(http::Request::get(url.as_str()), |request, token| {
        request.header(AUTHORIZATION, token.trim())
    });
    let request: HttpRequest = (request.body(HttpRequestBody::empty())).map_err(|e| failed(&e))?;
    let answer = client.execute(request).await.map_err(|e| failed(&e))?;
    if !answer.status().is_success() {
        return exec_err!(
            "AWS_CONTAINER_CREDENTIALS_FULL_URI answers {}",
            answer.status()
        );
    }
    Ok(answer
        .into_body()
        .bytes()
        .await
        .map_err(|e| failed(&e))?
        .into())
}

#[derive(Debug)]
struct ExpiringCredentials {
    source: Source,
    /// With the time to ask again.
    known: Mutex<Option<(Arc<AwsCredential>, DateTime<Utc>)>>,
}

#[async_trait]
impl CredentialProvider for ExpiringCredentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let (mut known, now) = (self.known.lock().await, Utc::now());
        if let Some((credential, _)) = known.as_ref().filter(|(_, until)| now < *until) {
            return Ok(credential.clone());
        }
        let answer = self.source.ask().await.map_err(|error| {
            let advice = "for a public bucket, set AWS_SKIP_SIGNATURE=true";
            object_store::Error::Generic {
                store: "S3",
                source: format!("there are no credentials: {}; {advice}", error.message()).into(),
            }
        })?;
        let expiry = answer
            .expiration
            .and_then(|it| it.parse::<DateTime<Utc>>().ok());
        let until = expiry.map_or(DateTime::<Utc>::MAX_UTC, |end| {
            end - MARGIN.min((end - now) / 2)
        });
        let credential = Arc::new(AwsCredential {
            key_id: answer.access_key_id,
            secret_key: answer.secret_access_key,
            token: answer.session_token,
        });
        Ok(known.insert((credential, until)).0.clone())
    }
}
