//! The admin API's errors.

use axum::response::{IntoResponse, Response};
use http::StatusCode;

use crate::model;
use crate::routes::BadTarget;

/// An RFC 9457 problem.
#[derive(Debug, utoipa::ToSchema)]
pub struct Problem {
    #[schema(value_type = u16)]
    status: StatusCode,
    /// What is wrong, and how to fix it.
    detail: String,
}

impl Problem {
    pub fn new(status: StatusCode, detail: impl ToString) -> Self {
        Self { status, detail: detail.to_string() }
    }

    pub fn invalid(detail: impl ToString) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, detail)
    }

    pub fn not_found(detail: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, detail)
    }
}

impl From<BadTarget> for Problem {
    fn from(error: BadTarget) -> Self {
        match error {
            BadTarget::Malformed(detail) => Self::invalid(detail),
            BadTarget::Unknown(detail) => Self::not_found(detail),
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let code =
            self.status.canonical_reason().unwrap_or_default().to_lowercase().replace(' ', "-");
        model::problem(self.status, &code, &self.detail).into_response()
    }
}
