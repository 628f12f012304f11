//! Errors as callers get them. The codes are part of the interface.

use std::{fmt, io};

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use firesteel_proto::agent::{Failure, FailureKind};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub type Answer<T> = Result<T, ApiError>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ErrorCode)]
pub enum Code {
    InvalidRequest,
    Unauthorized,
    Expired,
    Forbidden,
    QuotaExceeded,
    NotFound,
    TemplateNotFound,
    MethodNotAllowed,
    TooSlow,
    NameTaken,
    WrongState,
    KeyReused,
    TooLarge,
    CommandNotFound,
    CommandNotExecutable,
    Failed,
    TooManyRequests,
    Internal,
    BadGateway,
    NoCapacity,
    Unreachable,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Error)]
pub struct ApiError {
    pub code: Code,
    pub message: String,
    /// Whether the same request may succeed if it is sent again soon.
    pub retryable: bool,
}

impl Code {
    pub fn saying(self, message: impl ToString) -> ApiError {
        ApiError {
            code: self,
            message: message.to_string(),
            retryable: matches!(self, Self::NoCapacity | Self::TooManyRequests | Self::Unreachable),
        }
    }

    pub fn status(self) -> StatusCode {
        match self {
            Self::InvalidRequest => StatusCode::BAD_REQUEST,
            Self::Unauthorized | Self::Expired => StatusCode::UNAUTHORIZED,
            Self::Forbidden | Self::QuotaExceeded => StatusCode::FORBIDDEN,
            Self::NotFound | Self::TemplateNotFound => StatusCode::NOT_FOUND,
            Self::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
            Self::TooSlow => StatusCode::REQUEST_TIMEOUT,
            Self::NameTaken | Self::WrongState | Self::KeyReused => StatusCode::CONFLICT,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::CommandNotFound | Self::CommandNotExecutable | Self::Failed => {
                StatusCode::UNPROCESSABLE_ENTITY
            }
            Self::TooManyRequests => StatusCode::TOO_MANY_REQUESTS,
            Self::Internal => StatusCode::INTERNAL_SERVER_ERROR,
            Self::BadGateway => StatusCode::BAD_GATEWAY,
            Self::NoCapacity | Self::Unreachable => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    fn of(failure: &Failure) -> Self {
        match failure.kind {
            FailureKind::CommandNotFound => Self::CommandNotFound,
            FailureKind::CommandNotExecutable => Self::CommandNotExecutable,
            FailureKind::Other => Self::Failed,
            FailureKind::Missing => Self::NotFound,
            FailureKind::MissingTemplate => Self::TemplateNotFound,
            FailureKind::Taken => Self::NameTaken,
            FailureKind::WrongState => Self::WrongState,
            FailureKind::Forbidden => Self::Forbidden,
            FailureKind::Quota => Self::QuotaExceeded,
            FailureKind::Capacity => Self::NoCapacity,
            FailureKind::Invalid => Self::InvalidRequest,
        }
    }
}

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        let cause = error.chain().find_map(|cause| cause.downcast_ref::<io::Error>());
        // That of a request's own body comes by way of a reader.
        if let Some(own) = error.downcast_ref::<Self>().or_else(|| cause?.get_ref()?.downcast_ref())
        {
            return own.clone();
        }
        let usual = match cause.and_then(Errno::from_io_error) {
            Some(Errno::NOSPC | Errno::DQUOT | Errno::MFILE | Errno::NFILE | Errno::NOMEM) => {
                Code::NoCapacity
            }
            Some(Errno::IO | Errno::ROFS) => Code::Internal,
            _ => Code::Failed,
        };
        error
            .downcast_ref()
            .map_or(usual, Code::of)
            .saying(format_args!("{:.8000}", format!("{error:#}")))
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.code.status(), Json(&self)).into_response();
        if self.retryable {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from(1));
        }
        if response.status() == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response.extensions_mut().insert(self);
        response
    }
}
