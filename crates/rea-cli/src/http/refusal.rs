//! How a request is turned down.

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use rea_sync::Error;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: String,
}

pub(super) struct Refusal(pub StatusCode, pub String);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let advice = match self.0 {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        let mut response = (self.0, Json(ErrorBody { error: self.1 })).into_response();
        let advice = advice.map(|(name, value)| (name, HeaderValue::from_static(value)));
        response.headers_mut().extend(advice);
        response
    }
}

impl<E: Into<Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        match error.into() {
            Error::Invalid(message) => Self(StatusCode::BAD_REQUEST, message),
            other => Self(StatusCode::SERVICE_UNAVAILABLE, other.to_string()),
        }
    }
}

/// For a job. Trying again would not help with what needs a person, as 503 would suggest.
pub(super) fn declined(error: Error) -> Refusal {
    match error {
        Error::Blocked(message) => Refusal(StatusCode::CONFLICT, message),
        other => other.into(),
    }
}

pub(super) fn bad_query(rejection: QueryRejection) -> Refusal {
    Refusal(StatusCode::BAD_REQUEST, rejection.body_text())
}

/// An empty body stands for the default. `form` shows what any other should look like.
pub(super) fn optional_body<T: DeserializeOwned + Default>(
    body: &[u8],
    form: &str,
) -> Result<T, Error> {
    if body.trim_ascii().is_empty() {
        return Ok(T::default());
    }
    serde_json::from_slice(body)
        .map_err(|error| Error::Invalid(format!("the body must be empty, or like {form}: {error}")))
}
