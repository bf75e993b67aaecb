//! The embedded index, through its public API.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use rea_sync::sink::embedded::{EmbeddedReader, EmbeddedSink};
use rea_sync::sink::{IndexReader, Page, Sink, SinkError, Write};
use tempfile::{TempDir, tempdir};

fn put(id: &str, json: &str) -> Write {
    Write { id: id.into(), json: Some(json.into()) }
}

async fn apply(sink: &EmbeddedSink, writes: Vec<Write>) {
    let session = sink.session().await.unwrap();
    assert_eq!(session.clone().write(writes).await.unwrap(), []);
    session.commit().await.unwrap();
}

/// Each document gets a segment of its own, and a letter from `a` on as its id.
async fn index_of(documents: &[&str]) -> (TempDir, EmbeddedReader) {
    let dir = tempdir().unwrap();
    let sink = EmbeddedSink::open(dir.path()).unwrap();
    for (id, json) in ('a'..).zip(documents) {
        apply(&sink, vec![put(&id.to_string(), json)]).await;
    }
    (dir, sink.reader())
}

async fn ranked(
    reader: &EmbeddedReader,
    query: &str,
    offset: usize,
    limit: usize,
) -> Result<Vec<String>, SinkError> {
    Ok(reader
        .search(query, Page { offset, limit })
        .await?
        .hits
        .into_iter()
        .map(|hit| hit.id)
        .collect())
}

async fn assert_finds(reader: &EmbeddedReader, cases: &[(&str, &str)]) {
    let mut wrong = Vec::new();
    for (query, expected) in cases {
        let found = ranked(reader, query, 0, 100).await.map(|mut ids| {
            ids.sort();
            ids.concat()
        });
        if found.as_deref().ok() != Some(expected) {
            wrong.push((query, expected, found));
        }
    }
    assert!(wrong.is_empty(), "{wrong:?}");
}

fn meta(dir: &Path) -> serde_json::Value {
    serde_json::from_slice(&fs::read(dir.join("meta.json")).unwrap()).unwrap()
}

const ALBUMS: &[&str] = &[
    r#"{"AlbumId":5,"artist":{"Name":"AC/DC"},"tracks":[{"Name":"Let There Be Rock"},{"Name":"Go Down"}],"active":true}"#,
    r#"{"AlbumId":6,"artist":{"Name":"Queen"},"Title":"Live: The Best Rock & Roll","active":false,"note":null}"#,
    r#"{"AlbumId":70,"artist":{"Name":"Guns N' Roses"},"Title":"Chronicle, Vol. 1","tags":["what's up","C++","Re:Zero"]}"#,
    r#"{"mail":"jo@example.org","url":"https://example.org/a?b=1","Unit Price":0.99,"note":"queen"}"#,
];

#[tokio::test]
async fn operators_phrases_and_fields_select_documents() {
    let (_dir, reader) = index_of(ALBUMS).await;
    #[rustfmt::skip]
    assert_finds(&reader, &[
        ("", "abcd"), ("*", "abcd"), ("rock queen", "b"), ("rock AND down", "a"), ("down OR roses", "ac"),
        ("-rock", "cd"), ("rock NOT queen", "a"), ("(down OR queen) -live", "ad"), ("down OR -rock", "acd"),
        ("\"be rock\"", "a"), ("\"rock go\"", ""), ("tracks.Name:\"rock go\"", ""), ("\"dc let\"", ""),
        ("chron*", "c"), ("\"let th\"*", "a"), ("ac/d*", "a"), ("artist.Name:queen", "b"), ("ARTIST:que*", "b"),
        ("tracks.name:\"let there\"", "a"), ("AlbumId:5", "a"), ("AlbumId:(5 OR 6)", "ab"), ("70", "c"),
        ("active:true", "a"), ("\"Unit Price\":0.990", "d"), ("note:*", "d"),
    ]).await;
}

#[tokio::test]
async fn what_people_type_is_text() {
    let (_dir, reader) = index_of(ALBUMS).await;
    #[rustfmt::skip]
    assert_finds(&reader, &[
        ("AC/DC", "a"), ("Guns N' Roses", "c"), ("rock & roll", "b"), ("what's up?", "c"), ("C++", "c"),
        ("\"roses", "c"), ("roses)", "c"), ("([roses", "c"), ("Chronicle, Vol. 1", "c"), ("Live: The Best", "b"),
        ("Rock - Live", "b"), ("jo@example.org", "d"), ("https://example.org/a?b=1", "d"), ("Re:Zero", "c"),
        ("10:30", ""), ("&", ""), ("OR", ""),
    ]).await;
}

#[tokio::test]
async fn ranges_are_exact_over_mixed_numbers_and_times() {
    let (_dir, reader) = index_of(&[
        r#"{"n":-1.23,"at":"2021-01-01"}"#,
        r#"{"n":-1.2,"at":"2021-03-01T10:00:00Z"}"#,
        r#"{"n":0,"at":"2021-03-01T12:00:00.5+02:00"}"#,
        r#"{"n":5,"at":"2021-12-31 23:59:59"}"#,
        r#"{"n":10.5,"at":"2022-01-01"}"#,
        r#"{"n":123456789012345678901234567890}"#,
        r#"{"n":123456789012345678901234567891}"#,
    ])
    .await;
    #[rustfmt::skip]
    assert_finds(&reader, &[
        ("n:[0 TO 5]", "cd"), ("n:{0 TO 10.5}", "d"), ("n:[* TO -1.2}", "a"), ("n:>=-1.2 n:<1e1", "bcd"),
        ("n:-1.2", "b"), ("n:5.0", "d"), ("n:>123456789012345678901234567890", "g"), ("n:[5 TO 1]", ""),
        ("at:[2021-01-01 TO 2021-12-31]", "abcd"), ("at:>2021-03-01T10:00:00", "cde"), ("at:2021-03-01", "bc"),
        ("at:>2021", "e"), ("at:<=2021-02", "a"),
    ]).await;
}

#[tokio::test]
async fn text_is_folded_and_cut_in_every_script() {
    let long = "x".repeat(70_000);
    let (_dir, reader) = index_of(&[
        r#"{"t":"我爱北京天安门iPhone手机"}"#,
        r#"{"t":"東京のガイド 서울에서"}"#,
        r#"{"t":"Beyonce\u0301 Straße Søren ＦＵＬＬ Brand™"}"#,
        r#"{"t":"ΟΔΌΣ Ёлка мой कुल"}"#,
        &format!(r#"{{"t":"{long}"}}"#),
    ])
    .await;
    #[rustfmt::skip]
    assert_finds(&reader, &[
        ("京", "ab"), ("北京", "a"), ("京北", ""), ("t:iphone手机", "a"), ("ｶﾞｲﾄﾞ", "b"), ("カイト", ""), ("서울", "b"),
        ("BEYONCÉ strasse soren full brand", "c"), ("οδος елка МОЙ कुल", "d"), ("мои", ""), ("कल", ""), ("xxx*", "e"),
    ]).await;
}

#[tokio::test]
async fn better_matches_come_first_and_ties_go_by_id() {
    let same = r#"{"t":"red blue"}"#;
    let (_dir, reader) = index_of(&[same, same, r#"{"t":"red red"}"#, same]).await;
    assert_eq!(ranked(&reader, "red", 0, 2).await.unwrap(), ["c", "a"]);
    assert_eq!(ranked(&reader, "red", 2, 5).await.unwrap(), ["b", "d"]);
    assert_eq!(reader.search("red", Page { offset: 0, limit: 0 }).await.unwrap().total, 4);
}

async fn assert_ranks(reader: &EmbeddedReader, cases: &[(&str, &str)]) {
    for (query, expected) in cases {
        assert_eq!(ranked(reader, query, 0, 100).await.unwrap().concat(), *expected, "{query}");
    }
}

#[tokio::test]
async fn words_in_a_row_outrank_scattered_ones() {
    let tracks = "and one more track ".repeat(10);
    let (_dir, reader) = index_of(&[
        r#"{"album":{"title":"Un-Led-Ed","artist":"Dread Zeppelin"}}"#,
        &format!(r#"{{"album":{{"artist":"Led Zeppelin"}},"tracks":"{tracks}"}}"#),
        r#"{"album":{"title":"Led Astray"}}"#,
    ])
    .await;
    #[rustfmt::skip]
    assert_ranks(&reader, &[
        ("led zeppelin", "ba"), ("led & zeppelin", "ba"), ("led zep*", "ba"), ("album:(led zeppelin)", "ba"),
        ("zeppelin led", "ab"), ("led zeppelin -track", "a"), ("led -zeppelin", "c"), ("-(led zeppelin)", "c"),
    ]).await;
}

#[tokio::test]
async fn ranking_by_adjacency_never_gets_a_query_refused() {
    let words: String = (0..10_001).map(|n| format!(" w{n}")).collect();
    let (_dir, reader) = index_of(&[&format!(r#"{{"t":"first{words}"}}"#)]).await;
    assert_finds(&reader, &[("first w*", "a")]).await;
}

#[tokio::test]
async fn chinese_is_found_in_pieces_below_exact_runs() {
    let (_dir, reader) = index_of(&[
        r#"{"t":"iPhone15手机壳 红色"}"#,
        r#"{"t":"北京大学的图书馆"}"#,
        r#"{"t":"周末我们一起去了很远的北京图书馆看了一整天的书然后回家"}"#,
        r#"{"t":"东京在北方 海上 图书馆"}"#,
        r#"{"t":"ガイ イド"}"#,
    ])
    .await;
    #[rustfmt::skip]
    assert_ranks(&reader, &[
        ("红色手机壳", "a"), ("t:红色手机壳", "a"), ("红色iphone手机壳", "a"), ("红色iph*", "a"), ("蓝色手机壳", ""),
        ("北京图书馆", "cb"), ("\"北京图书馆\"", "c"), ("北京", "bc"), ("上海", ""), ("北京馆", ""), ("ガイド", ""),
    ]).await;
}

#[tokio::test]
async fn names_are_found_by_their_letters_and_digits() {
    let (_dir, reader) = index_of(&[
        r#"{"t":"iPhone 15"}"#,
        r#"{"t":"iPhone15手机壳"}"#,
        r#"{"t":"华为Mate60Pro"}"#,
        r#"{"t":"marker12 a 1"}"#,
        r#"{"t":"marker1 a1 3fa85f64"}"#,
    ])
    .await;
    #[rustfmt::skip]
    assert_ranks(&reader, &[
        ("iphone", "ab"), ("iphone15", "ba"), ("iphone 15", "ab"), ("mate60", "c"), ("t:华为mate60", "c"),
        ("mate 60 pro", "c"), ("mate60p*", "c"), ("mate6", ""), ("marker1", "e"), ("a1", "e"), ("85", ""), ("3fa8*", "e"),
    ]).await;
}

#[tokio::test]
async fn apostrophes_and_the_punctuation_of_abbreviations_are_optional() {
    let (_dir, reader) = index_of(&[
        r#"{"t":"Please Don't Stop"}"#,
        r#"{"t":"Queen’s l'amour O'Brien's"}"#,
        r#"{"t":"AC/DC and R.E.M."}"#,
        r#"{"t":"Rock 'n' Roll, dont"}"#,
    ])
    .await;
    #[rustfmt::skip]
    assert_finds(&reader, &[
        ("dont stop", "a"), ("\"please dont stop\"", "a"), ("\"don’t stop\"", "a"), ("don't", "ad"), ("t:dont", "ad"),
        ("queen", "b"), ("queen's", "b"), ("amour", "b"), ("o'brien", "b"), ("rock'n'roll", "d"),
        ("acdc", "c"), ("t:rem", "c"), ("R.E.M.", "c"), ("\"ac dc and\"", "c"), ("em", ""),
    ]).await;
}

#[tokio::test]
async fn a_wide_colon_follows_a_known_field_and_is_otherwise_text() {
    let (_dir, reader) =
        index_of(&[r#"{"name":"北京","价格":5}"#, r#"{"note":"注意：北京 10:30"}"#]).await;
    #[rustfmt::skip]
    assert_finds(&reader, &[
        ("name：北京", "a"), ("\"name\"：(北京 OR 上海)", "a"), ("价格：>4", "a"), ("note：10:30", "b"),
        ("注意：北京", "b"), ("note:注意：北京", "b"), ("警告：上海", ""),
    ]).await;
}

#[tokio::test]
async fn bad_queries_are_refused_with_the_fix() {
    let (_dir, reader) = index_of(ALBUMS).await;
    for (query, offset, limit, advice) in [
        ("titel:live", 0, 1, "did you mean `Title`"),
        ("AlbumId:>abc", 0, 1, "neither of numbers nor of times"),
        (&"(".repeat(5_000), 0, 1, "flatten it"),
        (&"a ".repeat(10_000), 0, 1, "shorten it"),
        ("a", usize::MAX, 1, "narrow the query"),
        ("a", 0, usize::MAX, "several pages"),
    ] {
        let answer = ranked(&reader, query, offset, limit).await;
        assert!(
            matches!(&answer, Err(SinkError::BadQuery(message)) if message.contains(advice)),
            "{answer:?}"
        );
    }
    let (_dir, empty) = index_of(&[]).await;
    assert_finds(&empty, &[("titel:live", ""), ("n:>1", "")]).await;
}

#[tokio::test]
async fn no_query_breaks_the_reader() {
    let (_dir, reader) = index_of(ALBUMS).await;
    let pieces: Vec<_> =
        " | | |(|)|\"|*|-|:|[|]| TO | OR |NOT |>|5|rock|let|t|artist:|AlbumId:|京|北京大|：|'|.|mp3|é|,|2021-01"
            .split('|')
            .collect();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3_000 {
        let query: String =
            (0..random.usize(..12)).map(|_| pieces[random.usize(..pieces.len())]).collect();
        let answer = ranked(&reader, &query, 0, 3).await;
        assert!(!matches!(answer, Err(SinkError::Unavailable(_))), "{query}: {answer:?}");
    }
}

#[tokio::test]
async fn documents_come_back_unchanged_and_rejects_keep_the_old_one() {
    let dir = tempdir().unwrap();
    let sink = EmbeddedSink::open(dir.path()).unwrap();
    let json = r#"{"b": 500.00, "a":1e999,"c":12345678901234567890123}"#;
    let ids = ["", "\0", "a", &"z".repeat(65_000), "北"];
    apply(&sink, ids.iter().map(|id| put(id, json)).collect()).await;

    let deep = format!("{{\"a\":{}{}}}", "[".repeat(100), "]".repeat(100));
    let bad = vec![
        put("a", "[]"),
        put("a", "{\"a\":01}"),
        put("a", "{} x"),
        put("a", &deep),
        put(&"z".repeat(65_001), "{}"),
    ];
    let session = sink.session().await.unwrap();
    assert_eq!(session.clone().write(bad).await.unwrap().len(), 5);
    session.commit().await.unwrap();

    let reader = sink.reader();
    assert_eq!(reader.ids(None, usize::MAX).await.unwrap().ids, ids);
    assert_eq!(reader.ids(Some(""), 2).await.unwrap().ids, ids[1..3]);
    assert_eq!(ranked(&reader, "", 0, 9).await.unwrap(), ids);
    for id in ids {
        assert_eq!(reader.get(id).await.unwrap().unwrap().doc.get(), json);
    }
}

#[tokio::test]
async fn a_document_rejected_half_way_leaves_nothing_in_its_neighbours() {
    let dir = tempdir().unwrap();
    let sink = EmbeddedSink::open(dir.path()).unwrap();
    let writes = vec![
        put("a", r#"{"name":"first","n":1}"#),
        put("a", r#"{"name":"ghost","n":2,"cut":"#),
        put("b", r#"{"name":"ghost","n":2,"huge":1e9999999999}"#),
        put("c", r#"{"name":"last","n":3}"#),
    ];
    let session = sink.session().await.unwrap();
    assert_eq!(session.clone().write(writes).await.unwrap().len(), 2);
    session.commit().await.unwrap();
    let cases = [("ghost", ""), ("n:2", ""), ("name:first n:1", "a"), ("name:last n:3", "c")];
    assert_finds(&sink.reader(), &cases).await;
    assert!(ranked(&sink.reader(), "huge:1", 0, 9).await.is_err());
}

#[tokio::test]
async fn a_long_call_keeps_the_last_state_of_each_id() {
    let dir = tempdir().unwrap();
    let sink = EmbeddedSink::open(dir.path()).unwrap();
    let mut random = fastrand::Rng::with_seed(3);
    let write = |step| {
        // Some groups fill up by count, and some by size.
        let padding = " ".repeat(if step % 1_500 == 1_499 { 3 << 20 } else { 0 });
        let json = (random.u8(..8) > 0).then(|| format!(r#"{{"v":{step}{padding}}}"#));
        Write { id: random.u32(..2_000).to_string(), json }
    };
    let writes: Vec<_> = (0..5_000).map(write).collect();
    let mut expected: BTreeMap<_, _> =
        writes.iter().map(|write| (write.id.clone(), write.json.clone())).collect();
    expected.retain(|_, json| json.is_some());
    apply(&sink, writes).await;

    let documents = sink.reader().documents(None, 5_000).await.unwrap();
    let held = documents.into_iter().map(|found| (found.id, Some(found.doc.get().to_owned())));
    assert!(held.eq(expected));
}

#[tokio::test]
async fn small_commits_converge_in_few_segments_under_a_second_reader() {
    let dir = tempdir().unwrap();
    let sink = EmbeddedSink::open(dir.path()).unwrap();
    let reader = EmbeddedReader::open(dir.path()).unwrap().unwrap();
    let mut random = fastrand::Rng::with_seed(2);
    let mut expected = BTreeMap::new();
    for round in 0..120 {
        let mut writes = Vec::new();
        for step in 0..8 {
            let id = random.u32(..200).to_string();
            let json = (random.u8(..4) > 0).then(|| format!(r#"{{"v":{round}.{step}}}"#));
            expected.insert(id.clone(), json.clone());
            writes.push(Write { id, json });
        }
        apply(&sink, writes).await;
        expected.retain(|_, json| json.is_some());
        let documents = reader.documents(None, 1_000).await.unwrap();
        let held: Vec<_> = documents
            .into_iter()
            .map(|found| (found.id, Some(found.doc.get().to_owned())))
            .collect();
        assert_eq!(held, Vec::from_iter(expected.clone()));
    }
    assert!(meta(dir.path())["segments"].as_array().unwrap().len() < 40);
}

#[tokio::test]
async fn writes_covered_by_another_commit_are_not_committed_again() {
    let dir = tempdir().unwrap();
    let sink = EmbeddedSink::open(dir.path()).unwrap();
    let first = sink.session().await.unwrap();
    first.clone().write(vec![put("a", "{}")]).await.unwrap();
    apply(&sink, vec![put("b", "{}")]).await;
    let before = meta(dir.path());
    first.commit().await.unwrap();
    assert_eq!(meta(dir.path()), before);
    assert_eq!(sink.reader().count().await.unwrap(), 2);
}

#[tokio::test]
async fn a_session_that_lost_writes_stays_failed_and_the_next_one_works() {
    let dir = tempdir().unwrap();
    let sink = EmbeddedSink::open(dir.path()).unwrap();
    apply(&sink, vec![put("a", "{}"), put("b", "{}")]).await;
    let (first, second) = (sink.session().await.unwrap(), sink.session().await.unwrap());
    first.clone().write(vec![put("a", r#"{"v":1}"#)]).await.unwrap();
    second.clone().write(vec![put("c", "{}")]).await.unwrap();

    // No file can be renamed over a directory.
    let (meta, aside) = (dir.path().join("meta.json"), dir.path().join("aside"));
    fs::rename(&meta, &aside).unwrap();
    fs::create_dir(&meta).unwrap();
    assert!(first.commit().await.is_err());
    fs::remove_dir(&meta).unwrap();
    fs::rename(&aside, &meta).unwrap();

    apply(&sink, vec![put("a", r#"{"v":2}"#)]).await;
    assert!(second.clone().write(vec![put("d", "{}")]).await.is_err());
    assert!(second.commit().await.is_err());
    assert_finds(&sink.reader(), &[("v:2", "a"), ("*", "ab")]).await;
}

#[tokio::test]
async fn identity_lasts_as_long_as_the_index() {
    let dir = tempdir().unwrap();
    assert!(EmbeddedReader::open(dir.path()).unwrap().is_none());
    let sink = EmbeddedSink::open(dir.path()).unwrap();
    assert!(EmbeddedSink::open(dir.path()).err().unwrap().to_string().contains("another rea"));
    let identity = sink.identity();
    drop(sink);
    assert_eq!(EmbeddedSink::open(dir.path()).unwrap().identity(), identity);

    // This is also what a crash half-way through creation leaves.
    fs::remove_file(dir.path().join("meta.json")).unwrap();
    assert_ne!(EmbeddedSink::open(dir.path()).unwrap().identity(), identity);
}

#[tokio::test]
async fn damage_and_newer_formats_are_named() {
    let (dir, _) = index_of(ALBUMS).await;
    let refusal = || EmbeddedSink::open(dir.path()).err().unwrap().to_string();
    let mut files = fs::read_dir(dir.path()).unwrap().map(|entry| entry.unwrap().path());
    let store =
        files.find(|path| path.extension().is_some_and(|extension| extension == "store")).unwrap();
    let mut flipped = fs::read(&store).unwrap();
    flipped[0] ^= 1;
    for content in [flipped, vec![7; 100], vec![]] {
        fs::write(&store, content).unwrap();
        let message = refusal();
        assert!(
            message.contains("delete that directory")
                && message.contains(dir.path().to_str().unwrap()),
            "{message}"
        );
    }
    fs::write(dir.path().join("rea.json"), r#"{"format":2}"#).unwrap();
    assert!(refusal().contains("newer rea"));
}
