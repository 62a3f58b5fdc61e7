//! The parts of the API's description that cannot be derived from its types.

use serde_json::json;
use utoipa::openapi::Schema;
use utoipa::{IntoParams, ToSchema};

/// A list in UTF-8: an item on each line, CSV, or for URLs a sitemap. One that is ambiguous is
/// refused, with its line and the cause.
#[derive(ToSchema)]
pub struct Lines(#[expect(dead_code, reason = "only its schema is used")] String);

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "only its schema is used")]
pub struct ColumnParameter {
    /// The name or number of the column that holds the items, in a list that has several.
    #[param(nullable = false)]
    column: Option<String>,
}

#[derive(ToSchema)]
#[schema(
    pattern = r"^[!#$%&'*+.^_`|~0-9A-Za-z-]+:[^\x00-\x08\x0a-\x1f\x7f]*$",
    example = "Accept-Language: de"
)]
pub struct HeaderLine(#[expect(dead_code, reason = "only its schema is used")] String);

pub fn schema(json: serde_json::Value) -> Schema {
    serde_json::from_value(json).expect("the schema is valid")
}

pub fn header_table() -> Schema {
    schema(json!({
        "type": "object",
        "description": "Request headers to fetch with.",
        "maxProperties": 100,
        "propertyNames": { "type": "string", "pattern": "^[!#$%&'*+.^_`|~0-9A-Za-z-]+$" },
        "additionalProperties": { "type": "string", "pattern": r"^[^\x00-\x08\x0a-\x1f\x7f]*$" },
    }))
}

pub fn ids() -> Schema {
    let number = json!({ "type": "integer", "minimum": i64::MIN, "maximum": i64::MAX });
    schema(
        json!({ "type": "array", "maxItems": 1_000_000, "items": { "oneOf": [{ "type": "string" }, number] } }),
    )
}

pub fn interval() -> Schema {
    const WITH_UNIT: &str = "^([1-9][0-9]{2,6} ?ms|[1-9][0-9]{0,3}( ?s)?|[1-9][0-9]{0,2} ?m(in)?|(1?[1-9]|2[0-4]) ?h|1 ?d)$";
    schema(json!({
        "description": "The time between refreshes, from 100 ms to a day. A minute by default.",
        "oneOf": [
            { "type": "number", "minimum": 0.1, "maximum": 86400, "description": "Seconds." },
            { "type": "string", "pattern": WITH_UNIT, "examples": ["30s", "5 min"] },
        ],
    }))
}
