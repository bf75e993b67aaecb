//! Folds text, so that the spellings which a reader takes for one word become one.

use icu_casemap::CaseMapper;
use icu_normalizer::{ComposingNormalizerBorrowed, DecomposingNormalizerBorrowed};
use icu_properties::props::{
    DefaultIgnorableCodePoint, GeneralCategory, GeneralCategoryGroup, Script,
};
use icu_properties::{CodePointMapData, CodePointSetData};

const ZERO_WIDTH_SPACE: char = '\u{200b}';
const ARABIC_TATWEEL: char = '\u{640}';

/// Replaces the contents of `folded` with `text` in lower case, in plain forms and without accents.
pub fn fold(text: &str, folded: &mut String) {
    folded.clear();
    if text.is_ascii() {
        folded.push_str(text);
        folded.make_ascii_lowercase();
        return;
    }
    for c in text.chars() {
        match c {
            ZERO_WIDTH_SPACE => folded.push(' '),
            ARABIC_TATWEEL => {}
            // Some symbols decompose into letters, which must not join the word before: Brand™.
            _ if category(c) == GeneralCategory::OtherSymbol => folded.extend([' ', c, ' ']),
            _ if CodePointSetData::new::<DefaultIgnorableCodePoint>().contains(c) => {}
            _ => folded.push(c),
        }
    }
    let decomposed = DecomposingNormalizerBorrowed::new_nfkd().normalize(folded);
    let unaccented = without_accents(&CaseMapper::new().fold_string(&decomposed));
    folded.clear();
    folded.push_str(&ComposingNormalizerBorrowed::new_nfc().normalize(&unaccented));
}

pub fn is_mark(c: char) -> bool {
    GeneralCategoryGroup::Mark.contains(category(c))
}

fn category(c: char) -> GeneralCategory {
    CodePointMapData::<GeneralCategory>::new().get(c)
}

fn without_accents(decomposed: &str) -> String {
    let mut plain = String::with_capacity(decomposed.len());
    let mut base = ' ';
    for c in decomposed.chars() {
        if is_mark(c) {
            if !is_accent(base, c) {
                plain.push(c);
            }
            continue;
        }
        base = c;
        // Unicode does not decompose these letters, yet people type them as the plain ones.
        match c {
            'ø' => plain.push('o'),
            'đ' | 'ð' => plain.push('d'),
            'ł' => plain.push('l'),
            'ħ' => plain.push('h'),
            'ı' => plain.push('i'),
            'æ' => plain.push_str("ae"),
            'œ' => plain.push_str("oe"),
            'þ' => plain.push_str("th"),
            'ʼ' | 'ʻ' | '’' | '‘' => plain.push('\''),
            _ => plain.push(c),
        }
    }
    plain
}

/// Whether writers commonly leave `mark` off `base`. Elsewhere a mark is a vowel, a tone or a part of
/// another letter, and words differ by it.
fn is_accent(base: char, mark: char) -> bool {
    match CodePointMapData::<Script>::new().get(base) {
        Script::Latin | Script::Greek | Script::Hebrew => true,
        Script::Common => !base.is_alphabetic(),
        // The dots of ё, and stress marks; but ѓ and ќ are letters.
        Script::Cyrillic => {
            matches!((base, mark), ('е', '\u{308}')) || (mark == '\u{301}' && !"гк".contains(base))
        }
        Script::Arabic => matches!(mark, '\u{64b}'..='\u{652}' | '\u{670}'),
        _ => false,
    }
}
