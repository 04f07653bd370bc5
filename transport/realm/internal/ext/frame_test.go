package ext

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

func sampleBodies() []Body {
	return []Body{
		new(Number(math.MaxUint64)),
		&Tally{Count: 3, Err: Error{Kinds: 1, Text: "full"}},
		new(Text("é\x00")),
		&Hello{Token: "t", Realm: "r", Role: "both", Key: "k", Connector: "c", Name: "n", Heartbeat: time.Second},
		&Welcome{Realm: "r", Role: "both", Heartbeat: time.Second, Window: 7, MaxBodySize: 9, MayPublish: true},
		&Source{Kind: driver.Existing, Queue: "q", Pattern: "a/#", From: "f", Consumer: "c", Prefetch: 3},
		&Name{Role: messaging.RoleConsumer, Name: "n"},
		&Selection{Queue: "q", Limit: 2, IDs: []string{"a", ""}},
		&QueueInfo{Messages: 1, Consumers: 2, DeadLetters: 3},
		&Letter{Attempts: 2, At: -5, Reason: "why", Record: "bytes"},
		&Refusals{{Index: 1, Err: Error{Kinds: 3, Text: "no"}}, {Index: MaxRecords - 1}},
		&Error{Kinds: 1 << 40, Text: "from a later version"},
		&Queues{{Name: "plain"}, {
			Name: "q", Transient: true, Exclusive: true, AutoDelete: true, Passive: true, Expires: time.Hour, MaxLength: 5,
			Arguments: map[string]any{"b": true, "i": int64(-2), "f": 1.5, "s": "text"},
		}},
		&Settle{Settlement: driver.Settlement{Tag: 4}, Count: 9},
		&Settle{Settlement: driver.Settlement{Tag: 4, Outcome: driver.Retry, Delay: time.Second}, Count: 1},
		&Settle{Settlement: driver.Settlement{Tag: 4, Outcome: driver.Dead, Reason: "why"}, Count: 1},
	}
}

func blank(b Body) Body { return reflect.New(reflect.TypeOf(b).Elem()).Interface().(Body) }

func whole(t *testing.T, b []byte) Frame {
	t.Helper()
	f, err := Split(b, MaxFrameSize)
	if err != nil || f.Size != len(b) {
		t.Fatalf("Split took %d of %d bytes: %v", f.Size, len(b), err)
	}
	return f
}

func TestBodiesRoundTrip(t *testing.T) {
	for _, want := range sampleBodies() {
		f, got := whole(t, Append([]byte("xy"), TypeResult, 300, want)[2:]), blank(want)
		if err := f.Decode(got); err != nil || f.Type != TypeResult || f.ID != 300 || !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v in %+v, %v; want %+v", got, f, err, want)
		}
		for size := range len(f.Body) {
			if err := (Frame{Body: f.Body[:size]}).Decode(blank(want)); !errors.Is(err, ErrProtocol) {
				t.Errorf("%T cut to %d bytes: %v", want, size, err)
			}
		}
		if f.Body = append(f.Body, 0); !errors.Is(f.Decode(blank(want)), ErrProtocol) {
			t.Errorf("%T decodes with a byte to spare", want)
		}
	}
}

func samplePublish() []byte {
	m := driver.Outbound{Message: messaging.Message{Queue: "jobs", ID: "a", Body: []byte("hi")}}
	return End(AppendRecord(BeginPublish(nil, 1, false), &m, ""), 0)
}

func sampleDeliver() []byte {
	m := driver.Outbound{Message: messaging.Message{Queue: "jobs", ID: "a", Body: []byte("hi")}}
	return End(AppendDelivery(Begin(nil, TypeDeliver, 2), Delivery{Tag: 1, Attempt: 1}, record.New(&m, "")), 0)
}

// These are the examples in docs/realm-extension.md.
func TestLayoutIsStable(t *testing.T) {
	const rec = "19 00 00 00 01 17 00 00 00 00 00 00 00 00 00 00 00 04 6a 6f 62 73 00 00 01 61 00 68 69"
	for want, frame := range map[string][]byte{
		"02 01 00 00 00 00":                                  Append(nil, TypeGreeting, 0, nil),
		"20 1f 00 00 00 01 00 " + rec:                        samplePublish(),
		"40 01 00 00 00 01":                                  Append(nil, TypeResult, 1, nil),
		"23 0c 00 00 00 02 00 04 6a 6f 62 73 00 00 00 20 00": Append(nil, TypeConsume, 2, &Source{Queue: "jobs", Prefetch: 32}),
		"09 21 00 00 00 02 01 01 00 " + rec:                  sampleDeliver(),
		"0a 04 00 00 00 02 00 01 01":                         appendSettle(nil, 2, &Settle{Settlement: driver.Settlement{Tag: 1}, Count: 1}),
	} {
		if got := fmt.Sprintf("% x", frame); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
	if TypePresence != 13 || TypeGoodbye != 48 || TypeLetter != 67 || MaxFrameSize != 16_999_424 {
		t.Error("the frame types or the limit have changed")
	}
}

func TestSplit(t *testing.T) {
	b := samplePublish()
	for size := range b {
		if f, err := Split(b[:size], MaxFrameSize); f.Size != 0 || err != nil {
			t.Errorf("the first %d bytes give %+v, %v", size, f, err)
		}
	}
	if _, err := Split(b[:headerSize], 8); !errors.Is(err, ErrProtocol) {
		t.Errorf("the header of a frame over the limit gives %v", err)
	}
	if _, err := Split([]byte{1, 0, 0, 0, 0}, 8); !errors.Is(err, ErrProtocol) {
		t.Errorf("a frame with no ID gives %v", err)
	}
}

func TestPublishHasABoundedNumberOfRecords(t *testing.T) {
	b := append(BeginPublish(nil, 1, true), make([]byte, MaxRecords*recordSizeSize)...)
	count := 0
	if mandatory, err := whole(t, End(b, 0)).Records(func([]byte) { count++ }); !mandatory || err != nil || count != MaxRecords {
		t.Errorf("got %d records, mandatory %v, %v", count, mandatory, err)
	}
	if _, err := whole(t, End(append(b, 0, 0, 0, 0), 0)).Records(func([]byte) {}); !errors.Is(err, ErrProtocol) {
		t.Errorf("one more gives %v", err)
	}
}

func TestMessageFramesDoNotAllocate(t *testing.T) {
	publish, deliver := whole(t, samplePublish()), whole(t, sampleDeliver())
	m, dst := driver.Outbound{Message: messaging.Message{Topic: "t"}}, make([]byte, 0, 256)
	if got := testing.AllocsPerRun(100, func() {
		End(AppendRecord(BeginPublish(dst, 1, true), &m, "me"), 0)
		_, _ = publish.Records(func([]byte) {})
		AppendDelivery(dst, Delivery{Tag: 1}, "record")
		_, _, _, _ = CutDelivery(deliver.Body)
		settle, _ := Split(appendSettle(dst, 1, &Settle{Count: 1}), MaxFrameSize)
		_, _ = settle.Settle()
		Append(dst, TypeResult, 1, nil)
	}); got != 0 {
		t.Errorf("%v allocations", got)
	}
}

func TestErrorKeepsItsKindsAndStaysText(t *testing.T) {
	for _, kind := range kinds {
		e := NewError(fmt.Errorf("%w and %w: \x1b[2J\n%s", kind, messaging.ErrNoRoute, strings.Repeat("x", 1<<20)))
		for _, other := range kinds {
			if want := errors.Is(other, kind) || errors.Is(other, messaging.ErrNoRoute); errors.Is(e, other) != want {
				t.Errorf("made from %q: errors.Is(%q) = %v", kind, other, !want)
			}
		}
		if len(e.Text) > maxErrorSize || strings.ContainsAny(e.Error(), "\x1b\n") {
			t.Errorf("the text has %d bytes and begins %.60q", len(e.Text), e.Error())
		}
	}
}

func TestNewQueues(t *testing.T) {
	given := map[string]any{"i": 1, "u": uint8(2), "f": float32(0.5), "s": Text("x")}
	got, err := NewQueues([]messaging.Queue{{Arguments: given}})
	if want := (map[string]any{"i": int64(1), "u": int64(2), "f": 0.5, "s": "x"}); err != nil || !reflect.DeepEqual(got[0].Arguments, want) || given["i"] != 1 {
		t.Errorf("got %v, %v, and left the caller %v", got, err, given)
	}
	for _, tc := range []struct {
		value any
		want  error
	}{{nil, messaging.ErrUnsupported}, {[]int{1}, messaging.ErrUnsupported}, {strings.Repeat("x", 256), messaging.ErrInvalid}} {
		if _, err := NewQueues([]messaging.Queue{{Arguments: map[string]any{"a": tc.value}}}); !errors.Is(err, tc.want) {
			t.Errorf("a %T gives %v, want %v", tc.value, err, tc.want)
		}
	}
}

func seeds() [][]byte {
	all := [][]byte{samplePublish(), sampleDeliver()}
	for _, body := range sampleBodies() {
		all = append(all, Append(nil, TypeResult, 1, body))
	}
	return all
}

// checkBytes reads b as every kind of frame. What decodes must encode to
// something no longer, which decodes and encodes to itself.
func checkBytes(t *testing.T, b []byte) {
	f, err := Split(b, 1<<16)
	if err != nil || f.Size == 0 {
		return
	}
	for _, sample := range sampleBodies() {
		first, second := blank(sample), blank(sample)
		if f.Decode(first) != nil {
			continue
		}
		encoded := Append(nil, f.Type, f.ID, first)
		if err := whole(t, encoded).Decode(second); err != nil || len(encoded) > f.Size || !bytes.Equal(Append(nil, f.Type, f.ID, second), encoded) {
			t.Fatalf("%x decodes as %+v, and that as %+v, %v", b, first, second, err)
		}
	}
	size := 0
	if _, _ = f.Records(func(rec []byte) { size += recordSizeSize + len(rec) }); size > len(f.Body) {
		t.Fatalf("%x has %d bytes of records", b, size)
	}
	if _, rec, rest, err := CutDelivery(f.Body); err == nil && len(rec)+len(rest) >= len(f.Body) {
		t.Fatalf("%x: CutDelivery makes no progress", b)
	}
}

func FuzzFrame(f *testing.F) {
	for _, seed := range seeds() {
		f.Add(seed)
	}
	f.Fuzz(checkBytes)
}

func TestMutatedFrames(t *testing.T) {
	random, all := rand.New(rand.NewPCG(1, 2)), seeds()
	for range 10_000 {
		b := slices.Clone(all[random.IntN(len(all))])
		for range 1 + random.IntN(3) {
			at, value := headerSize+random.IntN(len(b)-headerSize), byte(random.IntN(1<<random.IntN(9)))
			if random.IntN(4) == 0 {
				b = End(slices.Insert(b, at, value), 0)
			} else {
				b[at] = value
			}
		}
		checkBytes(t, b)
	}
}
