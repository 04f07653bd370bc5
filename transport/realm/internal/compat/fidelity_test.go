package compat

import (
	"strconv"
	"strings"
	"testing"
)

func TestFidelity(t *testing.T) {
	for want, bodies := range map[fidelity][]string{
		verbatim: {
			`{}`, `[]`, `null`, `0`, `-1.5`, `9007199254740992`, `1e+21`, `1e-7`, `"é😀\n\"<"`,
			`{"b":[1,{"a":true}],"a":"x y"}`,
		},
		respelled: {
			` 1`, "{}\n", `{ }`, `[ ]`, `[1, 2]`, `{"a": 1}`, `1.0`, `1e3`, `-0`, `0.0000001`, `1000000000000000000000`,
			`"\u003c"`, `"\/"`, `{"\u0061":1}`, `{"b":1,"2":1}`, `[[1.50]]`,
		},
		altered: {
			``, `hello`, `{"a":1`, "\"\xff\"", `9007199254740993`, `{"a":[1798908393154000001]}`, `1e999`, `1e-999`,
			`0.1234567890123456789`, `{"a":1,"a":2}`, `{"a":1,"\u0061":2}`, strings.Repeat("[", 33) + strings.Repeat("]", 33),
		},
	} {
		for _, body := range bodies {
			if got := fidelityOf([]byte(body)); got != want {
				t.Errorf("%q: got %d, want %d", body, got, want)
			}
		}
	}
}

func TestMatches(t *testing.T) {
	for _, c := range []struct{ pattern, yes, no string }{
		{"a/b", "a/b", "a A/b a/b/ a/b/c"},
		{"a/+", "a/b a/", "a a/b/c b/b"},
		{"+/+", "a/b /", "a a/b/c"},
		{"a/#", "a a/ a/b/c", "ab b/a"},
		{"a/+/#", "a/b a/b/c", "a"},
		{"#", "a a/b /", ""},
	} {
		for want, topics := range map[bool]string{true: c.yes, false: c.no} {
			for topic := range strings.FieldsSeq(topics) {
				if matches(c.pattern, topic) != want {
					t.Errorf("%q on %q: want %v", c.pattern, topic, want)
				}
			}
		}
	}
}

func TestLedgerKeepsOnlyTheLatest(t *testing.T) {
	var l ledger
	const count = 2*ledgerSize + 1
	for i := range count {
		l.record(copyID{id: strconv.Itoa(i)}, acked)
	}
	if l.fateOf(copyID{id: "0"}) != unseen || l.fateOf(copyID{id: strconv.Itoa(count - ledgerSize)}) != acked {
		t.Fatal("it kept the oldest, or forgot a recent one")
	}
}
