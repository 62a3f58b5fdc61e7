//! Lua scripts, their arguments and their replies.
//!
//! Every call to Redis is a script that echoes a number chosen by its caller, because fred can
//! hand a reply to the wrong caller while a Cluster slot migrates. Every script is safe to repeat,
//! because fred resends after a reconnect.

use std::sync::LazyLock;

use bytes::Bytes;
use fred::types::Value;

use super::StoreError;

const PRELUDE: &str = include_str!("scripts/prelude.lua");

pub struct Script {
    pub source: Bytes,
    pub sha: Bytes,
}

impl Script {
    /// `body` returns a table. The number to echo comes after its own arguments.
    pub fn new(body: &str) -> Self {
        let source = format!(
            "{PRELUDE}\nlocal function run()\n{body}\nend\nreturn {{ tonumber(ARGV[#ARGV]), run() }}"
        );
        Self { sha: fred::util::sha1_hash(&source).into(), source: source.into() }
    }
}

macro_rules! scripts {
    ($($name:ident = $file:literal;)*) => {$(
        pub static $name: LazyLock<Script> =
            LazyLock::new(|| Script::new(include_str!(concat!("scripts/", $file, ".lua"))));
    )*};
}

scripts! {
    ACQUIRE = "acquire";
    RENEW = "renew";
    COMMIT = "commit";
    RELEASE = "release";
    END_GENERATION = "end_generation";
    FOLLOW = "follow";
    APPEND = "append";
    LEAVE = "leave";
    DRAW = "draw";
    SPEND = "spend";
    COMMANDS = "commands";
    MERGE = "merge";
    CLAIM = "claim";
    FILTER_ADD = "filter_add";
    FILTER_SWAP = "filter_swap";
}

/// One argument of a script. Each travels as a separate string, so text can never become code.
pub trait Argument {
    fn into_value(self) -> Value;
}

/// A random name, sent as 8 bytes.
pub struct Id(pub u64);

macro_rules! arguments {
    ($($type:ty => |$value:ident| $convert:expr;)*) => {$(
        impl Argument for $type {
            fn into_value(self) -> Value {
                let $value = self;
                $convert
            }
        }
    )*};
}

arguments! {
    Bytes => |bytes| Value::Bytes(bytes);
    Vec<u8> => |bytes| Value::Bytes(bytes.into());
    String => |text| Value::Bytes(text.into());
    &'static str => |text| Value::Bytes(text.into());
    i64 => |number| Value::Integer(number);
    u64 => |number| Value::Integer(number as i64);
    usize => |number| Value::Integer(number as i64);
    bool => |flag| Value::Integer(flag.into());
    Id => |id| Value::Bytes(Bytes::copy_from_slice(&id.0.to_be_bytes()));
    Option<Id> => |id| id.map_or(Value::Bytes(Bytes::new()), Argument::into_value);
}

macro_rules! args {
    ($($argument:expr),* $(,)?) => {
        vec![$($crate::store::script::Argument::into_value($argument)),*]
    };
}
pub(super) use args;

/// The items of a reply, read in order.
pub struct Reply(std::vec::IntoIter<Value>);

impl Reply {
    pub fn of(value: Value) -> Result<Self, StoreError> {
        match value {
            Value::Array(items) => Ok(Self(items.into_iter())),
            // `heal` gives false in place of a list.
            Value::Null => Ok(Self(Vec::new().into_iter())),
            _ => Err(StoreError::Garbled),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.len() == 0
    }

    fn item(&mut self) -> Result<Value, StoreError> {
        self.0.next().ok_or(StoreError::Garbled)
    }

    pub fn number(&mut self) -> Result<i64, StoreError> {
        self.optional_number()?.ok_or(StoreError::Garbled)
    }

    pub fn optional_number(&mut self) -> Result<Option<i64>, StoreError> {
        Ok(self.item()?.as_i64())
    }

    pub fn flag(&mut self) -> Result<bool, StoreError> {
        Ok(self.number()? != 0)
    }

    pub fn bytes(&mut self) -> Result<Bytes, StoreError> {
        self.item()?.into_bytes().ok_or(StoreError::Garbled)
    }

    pub fn id(&mut self) -> Result<u64, StoreError> {
        let bytes = self.bytes()?[..].try_into();
        bytes.map(u64::from_be_bytes).map_err(|_| StoreError::Garbled)
    }

    pub fn list(&mut self) -> Result<Self, StoreError> {
        Self::of(self.item()?)
    }
}
