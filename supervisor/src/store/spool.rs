//! A list that may be too long for memory. It lives in a private SQLite database, which moves to a temporary file once it
//! outgrows its cache, so a short list needs no disk.

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension};
use serde::de::DeserializeOwned;
use serde::ser::{Error, SerializeSeq};
use serde::{Serialize, Serializer};
use std::marker::PhantomData;

pub struct Spool<T> {
    database: Connection,
    order: &'static str,
    len: usize,
    item: PhantomData<T>,
}

impl<T: Serialize + DeserializeOwned> Spool<T> {
    pub fn new() -> Result<Self> {
        Self::ordered_by("rowid")
    }

    /// `order` is SQL about the columns `key` and `item`, which holds JSON.
    pub fn ordered_by(order: &'static str) -> Result<Self> {
        let database = Connection::open("")?;
        database.execute_batch("PRAGMA journal_mode = OFF; CREATE TABLE items (key UNIQUE, item); BEGIN")?;
        Ok(Self { database, order, len: 0, item: PhantomData })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn extend(&mut self, items: impl IntoIterator<Item = T>) -> Result<()> {
        for item in items {
            let json = serde_json::to_string(&item)?;
            self.len += self.database.prepare_cached("INSERT INTO items (item) VALUES (?)")?.execute([json])?;
        }
        Ok(())
    }

    /// Replaces the item that has this key, or adds one.
    pub fn update(&mut self, key: &str, change: impl FnOnce(Option<T>) -> T) -> Result<()> {
        let old = self.find("SELECT item FROM items WHERE key = ?", key)?;
        self.len += usize::from(old.is_none());
        let json = serde_json::to_string(&change(old))?;
        self.database.prepare_cached("REPLACE INTO items VALUES (?, ?)")?.execute([key, &json])?;
        Ok(())
    }

    fn find(&self, query: &str, by: impl rusqlite::ToSql) -> Result<Option<T>> {
        let json: Option<String> = self.database.prepare_cached(query)?.query_row([by], |row| row.get(0)).optional()?;
        Ok(json.as_deref().map(serde_json::from_str).transpose()?)
    }

    pub fn items(&self) -> Result<impl Iterator<Item = Result<T>>> {
        let mut query = self.database.prepare(&format!("SELECT rowid FROM items ORDER BY {}", self.order))?;
        let places: Vec<i64> = query.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?;
        Ok(places
            .into_iter()
            .filter_map(|place| self.find("SELECT item FROM items WHERE rowid = ?", place).transpose()))
    }
}

impl<T: Serialize + DeserializeOwned> Serialize for Spool<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut list = serializer.serialize_seq(Some(self.len))?;
        for item in self.items().map_err(S::Error::custom)? {
            list.serialize_element(&item.map_err(S::Error::custom)?)?;
        }
        list.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_larger_than_the_cache_keeps_its_items_and_order() {
        let mut spool = Spool::ordered_by("item ->> 0 DESC, key").unwrap();
        for number in (0..5000).chain([7, 7, 9]) {
            let count = |old: Option<(u32, String)>| (old.map_or(1, |old| old.0 + 1), format!("{number:1000}"));
            spool.update(&format!("{number:04}"), count).unwrap();
        }
        let items: Vec<_> = spool.items().unwrap().map(Result::unwrap).collect();
        assert_eq!((spool.len(), items.len()), (5000, 5000));
        let first: Vec<_> = items[..4].iter().map(|(count, text)| (*count, text.trim())).collect();
        assert_eq!(first, [(3, "7"), (2, "9"), (1, "0"), (1, "1")]);
    }
}
