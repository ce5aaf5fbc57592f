/* Function tables for libraries that are loaded at run time. A table and its names are both made
 * from one list, so they cannot disagree, even where a header renames a function by a macro. */
#pragma once

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it is a member's name. */
#define SYMBOL_FIELD(name) __typeof__(name) *name;

/* Initializes such a table with functions that are linked in. */
#define SYMBOL_LINKED(name) name,

#define SYMBOL_QUOTED(text) #text
#define SYMBOL_NAME(name) SYMBOL_QUOTED(name),
#define SYMBOL_NAMES(LIST) ((const char *const[]){LIST(SYMBOL_NAME) NULL})

/* Fills a struct of SYMBOL_FIELDs. Returns the first name that the library lacks, or NULL. */
const char *symbols_find(void *library, const char *const *names, void *table);
