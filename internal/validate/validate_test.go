package validate

import (
	"errors"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

// expect checks that err is nil if cause is empty, and otherwise names it.
func expect(t *testing.T, err error, cause string) {
	t.Helper()
	if cause == "" && err != nil || cause != "" && (!errors.Is(err, messaging.ErrInvalid) || !strings.Contains(err.Error(), cause)) {
		t.Errorf("got %v, want an error with %q", err, cause)
	}
}

func TestPatternShowsTheRightSpelling(t *testing.T) {
	for pattern, right := range map[string]string{
		"a/+/c": "", "#": "", "a/#": "", "+": "", "a.b/+": "", "a//+": "", "a.b": "",
		"a/*": "a/+", "users.*": "users/+", "users.#": "users/#", "a/b+": "a/+",
		"a/#/b": "a/+/b", "a/b#": "a/#", "a/**": "a/#", "*": "+", "v1.2/*": "v1.2/+",
	} {
		if right != "" {
			right = "did you mean " + strconv.Quote(right)
		}
		expect(t, Pattern(pattern), right)
	}
}

func TestRespellingIsAlwaysValid(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 5000 {
		pattern := make([]byte, 1+random.IntN(8))
		for i := range pattern {
			pattern[i] = "ab/.+#*"[random.IntN(7)]
		}
		right := respell(string(pattern))
		levels := strings.Split(right, "/")
		for i, level := range levels {
			if strings.ContainsAny(level, "+#*") && level != "+" && (level != "#" || i != len(levels)-1) {
				t.Fatalf("%q is respelled as %q", pattern, right)
			}
		}
		expect(t, Pattern(right), "")
	}
}

func TestMessage(t *testing.T) {
	type message = messaging.Message
	longest := strings.Repeat("x", messaging.MaxNameSize)
	many := map[string]string{}
	for i := range messaging.MaxHeaders + 1 {
		many[strconv.Itoa(i)] = ""
	}
	for _, c := range []struct {
		m     message
		cause string
	}{
		{message{Topic: "lang/c++/é", ID: longest, Key: "\xff"}, ""},
		{message{Queue: longest, Body: make([]byte, messaging.MaxBodySize)}, ""},
		{message{Exchange: "x"}, ""},
		{message{}, "no address"},
		{message{Topic: "t", Queue: "q"}, "more than one"},
		{message{Queue: "q", Exchange: "x"}, "more than one"},
		{message{RoutingKey: "k"}, "needs an Exchange"},
		{message{Topic: "a/+"}, "wildcard"},
		{message{Topic: "#"}, "wildcard"},
		{message{Queue: "a\nb"}, `"a\nb" holds a control character`},
		{message{Queue: "a\u009bb"}, "control character"},
		{message{Topic: "\xff"}, "UTF-8"},
		{message{Queue: longest + "x"}, "256 bytes"},
		{message{Queue: "q", AppID: longest + "x"}, "AppID"},
		{message{Queue: "q", Body: make([]byte, messaging.MaxBodySize+1)}, "Body"},
		{message{Queue: "q", TTL: -1}, "TTL"},
		{message{Queue: "q", Timestamp: time.Unix(-1, 0)}, "1970"},
		{message{Queue: "q", Headers: many}, "1025 entries"},
		{message{Queue: "q", Headers: map[string]string{"": "v"}}, "empty"},
		{message{Queue: "q", Headers: map[string]string{"CC": "v"}}, "reserved"},
		{message{Queue: "q", Headers: map[string]string{"ferry-attempt": "9"}}, "reserved"},
		{message{Queue: "q", Headers: map[string]string{"k": strings.Repeat("v", messaging.MaxHeadersSize)}}, "65537 bytes"},
	} {
		expect(t, Message(&c.m), c.cause)
	}
}

func TestTopology(t *testing.T) {
	type (
		queues   = []messaging.Queue
		bindings = []messaging.Binding
	)
	for _, c := range []struct {
		topology messaging.Topology
		cause    string
	}{
		{messaging.Topology{Queues: queues{{}}, Bindings: bindings{{Exchange: "x"}}}, ""},
		{messaging.Topology{Bindings: bindings{{Exchange: "x"}}}, "exactly one"},
		{messaging.Topology{Bindings: bindings{{Exchange: "x", Queue: "q", ToExchange: "y"}}}, "exactly one"},
		{messaging.Topology{Bindings: bindings{{Queue: "q"}}}, "Binding.Exchange is empty"},
		{messaging.Topology{Queues: queues{{}, {}}}, "only one"},
		{messaging.Topology{Queues: queues{{Passive: true}}}, "needs a Name"},
		{messaging.Topology{Queues: queues{{Name: "q", MaxLength: -1}}}, "MaxLength"},
		{messaging.Topology{Exchanges: []messaging.Exchange{{}}}, "Exchange.Name is empty"},
	} {
		expect(t, Topology(c.topology), c.cause)
	}
}
