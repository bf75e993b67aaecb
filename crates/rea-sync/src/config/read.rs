//! From the file's text to a `Config`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use toml::de::DeTable;

use super::pull::pull;
use super::section::{File, Section};
use super::sinks::{SinkConfig, placement, sinks};
use super::sources::{note_mirrored, sources};
use super::tenants::{TenantConfig, tenants, token};
use super::upkeep::{self, upkeep};
use super::{
    Config, ConfigError, Definition, IndexConfig, NodeConfig, RelationConfig, SourceConfig, Text,
};
use crate::error::suggest;

type Result<T> = std::result::Result<T, ConfigError>;

pub(super) const DEFAULT_NAME: &str = "default";
const DEFAULT_LISTEN: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 7878);
const MAX_NAME_BYTES: usize = 64;
const MAX_RELATION_DEPTH: usize = 24;

const NODE_SETTINGS: [&str; 6] = ["table", "fields", "computed", "where", "one", "many"];

pub(super) fn config(text: &str, path: &Path) -> Result<Config> {
    let file = File::new(text, path);
    let table = DeTable::parse(text).map_err(|error| {
        let place = file.place(error.span().map(|span| span.start));
        place.error(format!("this is not valid TOML: {}", error.message()))
    })?;
    let top = Section::top(&file, table.get_ref());
    top.allow_only(&[
        "name",
        "listen",
        "behind_tls_proxy",
        "data_dir",
        "token",
        "read_token",
        "log",
        "source",
        "sink",
        "tenant",
        "index",
    ])?;
    let folder = path.parent().unwrap_or(Path::new(""));
    let setting = |key| top.text(key)?.map(expand).transpose();

    let mut sources = sources(&top, folder)?;
    let sinks = sinks(&top, folder)?;
    let (mut tokens, mut files) = (Vec::new(), vec![path.to_owned()]);
    let operators_token = token(&top, "token", &mut tokens)?;
    let (read_token, tenants) =
        (token(&top, "read_token", &mut tokens)?, tenants(&top, &mut tokens)?);
    let known = Known { sources: &sources, sinks: &sinks, tenants: &tenants, folder };
    let indexes = named(&top, "index")?;
    let indexes = indexes.iter().map(|section| index(section, &known, &mut files));
    let mut indexes = indexes.collect::<Result<Vec<_>>>()?;
    for tenant in &tenants {
        let own = Vec::from_iter(
            indexes.iter_mut().filter(|it| it.budget.as_ref() == Some(&tenant.budget)),
        );
        let share = tenant.share(own.len().max(1))?;
        own.into_iter().for_each(|index| index.share = share);
    }
    if indexes.is_empty() {
        return Err(top
            .name
            .error("no index is defined; add [index.NAME] with a line such as table = \"album\""));
    }
    note_mirrored(&mut sources, &mut indexes)?;
    let behind_tls_proxy = top.flag("behind_tls_proxy")?;
    Ok(Config {
        name: setting("name")?.as_ref().map_or(Ok(DEFAULT_NAME.into()), plain_name)?,
        listen: listen(setting("listen")?, behind_tls_proxy)?,
        behind_tls_proxy,
        data_dir: folder.join(setting("data_dir")?.map_or("rea-data".into(), |dir| dir.text)),
        token: operators_token,
        read_token,
        kafka: super::kafka::log(&top, folder, &indexes)?,
        tenants,
        files,
        sources,
        indexes,
        left_out: Vec::new(),
    })
}

/// Replaces each `${NAME}` with that environment variable.
pub(super) fn expand(mut value: Text) -> Result<Text> {
    value.text = expand_text(&value.text).map_err(|problem| value.error(problem))?;
    Ok(value)
}

/// A variable that stands for a URL's user or password is percent-encoded, so it may hold anything.
pub(super) fn expand_text(text: &str) -> std::result::Result<String, String> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        let name;
        (name, rest) = after.split_once('}').ok_or("a `${` has no closing `}`")?;
        let value = std::env::var(name).map_err(|_| {
            format!("the environment variable {name} is not set; set it, or write its value here")
        })?;
        expanded += before;
        if expanded.contains("://") && rest.contains('@') {
            expanded.extend(utf8_percent_encode(&value, NON_ALPHANUMERIC));
        } else {
            expanded += &value;
        }
    }
    Ok(expanded + rest)
}

/// Such names end up in file names, topics, triggers and URLs.
fn plain_name(name: &Text) -> Result<String> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    if (1..=MAX_NAME_BYTES).contains(&name.text.len()) && name.text.bytes().all(is_plain) {
        return Ok(name.text.clone());
    }
    let rule = format!("use 1 to {MAX_NAME_BYTES} ASCII letters, digits, `_` or `-`");
    Err(name.error(format!("{:?} cannot be a name; {rule}", name.text)))
}

pub(super) fn named<'a>(top: &Section<'a>, key: &str) -> Result<Vec<Section<'a>>> {
    let sections = top.sections(key)?;
    let mut seen = std::collections::HashSet::new();
    for section in &sections {
        if !seen.insert(plain_name(&section.name)?.to_lowercase()) {
            return Err(section
                .name
                .error(format!("another {key} has this name but for letter case; rename one")));
        }
    }
    Ok(sections)
}

fn listen(address: Option<Text>, is_behind_tls_proxy: bool) -> Result<SocketAddr> {
    let Some(address) = address else { return Ok(DEFAULT_LISTEN) };
    let found =
        address.text.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    let found = found.ok_or_else(|| {
        address.error("`listen` must be an address and a port, such as \"127.0.0.1:7878\"")
    })?;
    if !found.ip().is_loopback() && !is_behind_tls_proxy {
        return Err(address.error(
            "beyond loopback the token would cross the network in the clear; listen on 127.0.0.1, \
             or put a TLS proxy in front and set behind_tls_proxy = true",
        ));
    }
    Ok(found)
}

/// What an index may refer to.
struct Known<'a> {
    sources: &'a [SourceConfig],
    sinks: &'a [SinkConfig],
    tenants: &'a [TenantConfig],
    folder: &'a Path,
}

fn index(
    section: &Section<'_>,
    known: &Known<'_>,
    files: &mut Vec<PathBuf>,
) -> Result<IndexConfig> {
    let pull = pull(section, known.sources, known.folder)?;
    let (is_pushed, common) =
        (section.flag("push")?, ["sink", "mapping", "tenant", "push", "pull"]);
    let own = match (&pull, is_pushed) {
        (Some(_), _) => [&["source", "watch"][..], &upkeep::SETTINGS].concat(),
        (None, true) => vec!["grace_period"],
        (None, false) => [&NODE_SETTINGS[..], &["source"], &upkeep::SETTINGS].concat(),
    };
    if let Some(rule) = section.repeated("watch")?.first().filter(|_| pull.is_none()) {
        return Err(rule.name.error(r#"`watch` needs an owner to ask; add pull = { url = "…" }"#));
    }
    section.allow_only(&[&own[..], &common].concat())?;
    let definition = match pull.is_some() || is_pushed {
        true => Definition::Supplied,
        false => Definition::Tables {
            source: source_name(section, known.sources)?,
            root: node(section, 0)?.into(),
        },
    };
    let upkeep = upkeep(section)?;
    let api = pull.as_ref().and_then(|pull| pull.api.as_ref());
    if upkeep.standby.is_some() && api.is_some_and(|api| api.ids_url.is_none()) {
        return Err(section.name.error("a standby is refilled from `ids_url`; add that to `pull`"));
    }
    let tenant = section.text("tenant")?;
    let tenant = tenant.map(|name| one_of(known.tenants, |tenant| &tenant.name, "tenant", &name));
    Ok(IndexConfig {
        name: section.name.text.clone(),
        definition,
        placement: placement(section, known.sinks, known.folder, files)?,
        upkeep,
        pull,
        budget: tenant.transpose()?.map(|tenant| tenant.budget.clone()),
        share: Default::default(),
    })
}

pub(super) fn source_name(index: &Section<'_>, sources: &[SourceConfig]) -> Result<String> {
    match (index.text("source")?, sources) {
        (_, []) => Err(index.name.error(
            "no source is defined; add [source.NAME] with a line such as url = \"sqlite:shop.db\"",
        )),
        (None, [only]) => Ok(only.name.clone()),
        (None, [first, ..]) => Ok(index.required_text("source", &first.name)?.text),
        (Some(name), _) => {
            Ok(one_of(sources, |source| &source.name, "source", &name)?.name.clone())
        }
    }
}

/// The source, sink or tenant that `name` refers to.
pub(super) fn one_of<'a, T>(
    known: &'a [T],
    name_of: fn(&T) -> &String,
    kind: &str,
    name: &Text,
) -> Result<&'a T> {
    known.iter().find(|known| name_of(known).eq_ignore_ascii_case(&name.text)).ok_or_else(|| {
        let fix = suggest(&name.text, known.iter().map(|known| name_of(known).as_str()));
        name.error(format!("there is no {kind} `{}`; {fix}", name.text))
    })
}

fn node(section: &Section<'_>, depth: usize) -> Result<NodeConfig> {
    let mut nested = Vec::new();
    for (key, is_many) in [("one", false), ("many", true)] {
        nested.extend(section.sections(key)?.into_iter().map(|section| (section, is_many)));
    }
    nested.sort_by_key(|(section, _)| section.line());
    Ok(NodeConfig {
        table: section.required_text("table", "album")?,
        fields: section.list("fields")?,
        computed: section.pairs("computed", r#"{ name = "SQL" }"#)?.unwrap_or_default(),
        filter: section.text("where")?,
        order_by: section.text("order_by")?,
        relations: nested
            .iter()
            .map(|(section, is_many)| relation(section, *is_many, depth + 1))
            .collect::<Result<_>>()?,
    })
}

fn relation(section: &Section<'_>, is_many: bool, depth: usize) -> Result<RelationConfig> {
    if depth > MAX_RELATION_DEPTH {
        return Err(section
            .name
            .error(format!("relations nest {MAX_RELATION_DEPTH} deep at most; flatten this one")));
    }
    section
        .allow_only(&[&NODE_SETTINGS[..], &["on", "through", "through_on", "order_by"]].concat())?;
    let columns = |key, example| match section.pairs(key, example)? {
        Some(pairs) if pairs.is_empty() => {
            Err(section.name.error(format!("`{key}` is empty; write {key} = {example}")))
        }
        pairs => Ok(pairs),
    };
    let relation = RelationConfig {
        name: section.name.clone(),
        is_many,
        on: columns("on", r#"{ parent_column = "child_column" }"#)?,
        through: section.text("through")?,
        through_on: columns("through_on", r#"{ through_column = "child_column" }"#)?,
        node: node(section, depth)?,
    };
    if relation.through.is_none() && relation.through_on.is_some() {
        return Err(section.name.error("`through_on` needs `through`; for a direct join use `on`"));
    }
    Ok(relation)
}
