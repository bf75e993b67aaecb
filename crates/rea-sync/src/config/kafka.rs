//! The `[log]` table, and the settings by which any table reaches Kafka.

use std::path::Path;

use rea_log::kafka::{Kafka, Mechanism};

use super::read::expand;
use super::section::Section;
use super::{ConfigError, Definition, IndexConfig};
use crate::error::suggest;

type Result<T> = std::result::Result<T, ConfigError>;

pub(super) const ACCESS: [&str; 7] =
    ["security", "ca_file", "cert_file", "key_file", "user", "password", "mechanism"];
const MAX_PARTITIONS: u32 = 256;
/// Each with whether it has TLS, and whether SASL.
const PROTOCOLS: [(&str, (bool, bool)); 4] = [
    ("plaintext", (false, false)),
    ("ssl", (true, false)),
    ("sasl_plaintext", (false, true)),
    ("sasl_ssl", (true, true)),
];
const MECHANISMS: [(&str, Mechanism); 3] = [
    ("scram-sha-512", Mechanism::ScramSha512),
    ("scram-sha-256", Mechanism::ScramSha256),
    ("plain", Mechanism::Plain),
];

pub(super) fn log(
    top: &Section<'_>,
    folder: &Path,
    indexes: &[IndexConfig],
) -> Result<Option<Kafka>> {
    let Some(section) = top.section("log")? else { return Ok(None) };
    section.allow_only(&[&["kafka", "partitions"][..], &ACCESS].concat())?;
    let has_no_other_copy = |index: &&IndexConfig| {
        index.placement.is_none() && index.definition == Definition::Supplied && !index.can_list()
    };
    if let Some(index) = indexes.iter().find(has_no_other_copy) {
        return Err(section.name.error(format!(
            "index `{}` could not be filled again after a takeover, as it is on one process's disk; give it a `sink`",
            index.name
        )));
    }
    cluster(&section, "kafka", folder).map(Some)
}

/// The value of one of `known`, in any letter case.
pub(super) fn choice<T: Copy>(
    section: &Section<'_>,
    key: &str,
    known: &[(&str, T)],
) -> Result<Option<T>> {
    let Some(text) = section.text(key)?.map(expand).transpose()? else { return Ok(None) };
    let found = known.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.text.trim()));
    found.map(|(_, value)| Some(*value)).ok_or_else(|| {
        let fix = suggest(&text.text, known.iter().map(|(name, _)| *name));
        text.error(format!("there is no `{key}` {:?}; {fix}", text.text))
    })
}

/// The errors leave out the values, for a password in the wrong place.
pub(super) fn cluster(section: &Section<'_>, brokers: &str, folder: &Path) -> Result<Kafka> {
    let setting = |key| section.text(key)?.map(expand).transpose();
    let list = expand(section.required_text(brokers, "localhost:9092")?)?;
    let addresses = Vec::from_iter(list.text.split(',').map(str::trim));
    let is_address = |address: &&str| {
        address.rsplit_once(':').is_some_and(|(host, port)| {
            !host.is_empty() && !host.contains(['@', '/', ' ']) && port.parse::<u16>().is_ok()
        })
    };
    if !addresses.iter().all(is_address) {
        return Err(list.error(format!(
            "`{brokers}` must be like \"HOST:PORT\", or several with commas between them"
        )));
    }
    let mut kafka = Kafka::new(&addresses.join(","));
    if let Some(partitions) = section.number("partitions", MAX_PARTITIONS)? {
        kafka = kafka.partitions(partitions.get());
    }
    let (ca_file, certificate, key) =
        (setting("ca_file")?, setting("cert_file")?, setting("key_file")?);
    let (user, password, mechanism) =
        (setting("user")?, setting("password")?, choice(section, "mechanism", &MECHANISMS)?);
    let (has_files, has_user) = (ca_file.is_some() || certificate.is_some(), user.is_some());
    // A password does not travel in the clear unless the file says so.
    let (has_tls, has_sasl) =
        choice(section, "security", &PROTOCOLS)?.unwrap_or((has_files || has_user, has_user));
    let refuse = |problem: &str| Err(section.name.error(problem));
    if has_files && !has_tls {
        return refuse(
            "`ca_file` and `cert_file` need TLS; set `security` to \"ssl\" or \"sasl_ssl\"",
        );
    }
    kafka = match (user, password, has_sasl) {
        (Some(user), Some(password), true) => {
            kafka.sasl(mechanism.unwrap_or(MECHANISMS[0].1), &user.text, &password.text)
        }
        (None, None, false) if mechanism.is_none() => kafka,
        _ => {
            return refuse(
                "SASL takes both `user` and `password`, and a `security` that begins with \"sasl\" if any",
            );
        }
    };
    kafka = match (certificate, key) {
        (Some(certificate), Some(key)) => {
            kafka.client_certificate(&folder.join(certificate.text), &folder.join(key.text))
        }
        (None, None) => kafka,
        _ => return refuse("`cert_file` and `key_file` go together; set both, or neither"),
    };
    Ok(match ca_file {
        Some(file) => kafka.ca_file(&folder.join(file.text)),
        None if has_tls => kafka.tls(),
        None => kafka,
    })
}
