package record

import (
	"errors"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

func samples() []driver.Outbound {
	return []driver.Outbound{
		{Message: messaging.Message{Topic: "a/b", ID: "1"}},
		{Message: messaging.Message{Queue: "q", ID: "2", Body: []byte(strings.Repeat("\x00\xff", 600))}},
		{
			Message: messaging.Message{
				Exchange: "x", RoutingKey: "r.k", Body: []byte("body"), Headers: map[string]string{"a": "", "b": strings.Repeat("v", 700)},
				ID: "3", Key: "k", TTL: time.Minute, ContentType: "ct", CorrelationID: "c", ReplyTo: "r", ContentEncoding: "e",
				Type: "t", AppID: "app", UserID: "u", Timestamp: time.Unix(-5, 0), Priority: 255, Transient: true,
			},
			Envelope: driver.Envelope{Expires: time.Unix(2e9, 7), Call: true, Failure: &messaging.RemoteError{Code: "panic", Message: "boom"}},
		},
	}
}

func decoded(r Record) (in driver.Inbound) {
	r.Decode(&in)
	return in
}

func TestRoundTrip(t *testing.T) {
	for _, m := range samples() {
		want := driver.Inbound{Delivery: messaging.Delivery{Message: m.Message, From: "me"}, Envelope: m.Envelope}
		r := New(&m, "me")
		if got := decoded(r); !reflect.DeepEqual(got, want) {
			t.Errorf("New: got %+v, want %+v", got, want)
		}
		var got driver.Inbound
		if err := Decode(Append([]byte("xy"), &m, "me")[2:], &got); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("Append: got %+v, %v, want %+v", got, err, want)
		}
		route := r.Route()
		if route.Address != m.Topic+m.Queue+m.Exchange || route.RoutingKey != m.RoutingKey || route.From != "me" || r.ID() != m.ID ||
			r.Body() != string(m.Body) || r.ContentType() != m.ContentType {
			t.Errorf("the accessors of message %s give %+v, ID %q", m.ID, route, r.ID())
		}
	}
}

func TestEveryMessageFieldIsInTheSample(t *testing.T) {
	m := reflect.ValueOf(samples()[2].Message)
	for field, value := range m.Fields() {
		if value.IsZero() && !slices.Contains([]string{"Topic", "Queue", "Native"}, field.Name) {
			t.Errorf("the round trip does not cover Message.%s", field.Name)
		}
	}
}

func TestLayoutIsStable(t *testing.T) {
	m := driver.Outbound{Message: messaging.Message{Queue: "q", ID: "i", Key: "k", Body: []byte("B")}}
	const want = "\x01\x17\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x01q\x00\x01f\x01i\x01\x01kB"
	if got := New(&m, "f"); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestReservedHeadersAreKeptButHidden(t *testing.T) {
	m := samples()[2]
	m.Headers = map[string]string{"ferry-to": "x"}
	r := New(&m, "").WithoutExpiry()
	if value, _ := r.Header("ferry-to"); value != "x" {
		t.Errorf("Header = %q, want x", value)
	}
	if in := decoded(r); in.Headers != nil || in.TTL != 0 || !in.Expires.IsZero() || !in.Call {
		t.Errorf("decoded %+v", in)
	}
}

func TestDistantExpiryDoesNotWrap(t *testing.T) {
	m := samples()[0]
	m.Expires = time.Now().Add(math.MaxInt64)
	if got := New(&m, "").Expires(); got != math.MaxInt64 {
		t.Errorf("Expires = %d", got)
	}
}

func TestParseRefuses(t *testing.T) {
	half := strings.Repeat("v", messaging.MaxHeadersSize/2)
	for name, m := range map[string]messaging.Message{
		"no address":   {},
		"long name":    {Topic: strings.Repeat("t", 256)},
		"long body":    {Topic: "t", Body: make([]byte, messaging.MaxBodySize+1)},
		"long headers": {Topic: "t", Headers: map[string]string{"a": half, "b": half}},
	} {
		if _, err := Parse(Append(nil, &driver.Outbound{Message: m}, "")); !errors.Is(err, messaging.ErrInvalid) {
			t.Errorf("%s: %v", name, err)
		}
	}
	r := New(&samples()[2], "me")
	for n := range r.bodyOffset() {
		if _, err := Parse([]byte(r[:n])); err == nil {
			t.Fatalf("the first %d bytes parse", n)
		}
	}
}

func TestAllocations(t *testing.T) {
	m := driver.Outbound{Message: messaging.Message{Topic: "a/b", ID: "id", Key: "k", Body: make([]byte, 256)}}
	if got := testing.AllocsPerRun(100, func() { decoded(New(&m, "me")) }); got > 2 {
		t.Errorf("%v allocations to encode and decode, want at most 2", got)
	}
}

func FuzzParse(f *testing.F) {
	for _, m := range samples() {
		f.Add(Append(nil, &m, "me"))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var direct driver.Inbound
		r, err := Parse(b)
		if decodeErr := Decode(b, &direct); (err == nil) != (decodeErr == nil) {
			t.Fatalf("Parse: %v, but Decode: %v", err, decodeErr)
		}
		if err != nil {
			return
		}
		if in := decoded(r); !reflect.DeepEqual(in, direct) || r.ID() != in.ID || r.Route().From != in.From {
			t.Fatalf("decoded as %+v and as %+v", in, direct)
		}
		if _, err := Parse([]byte(r.Edit(func(*driver.Outbound) {}))); err != nil {
			t.Fatalf("encoded again: %v", err)
		}
	})
}
