package sio

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"
	"unicode/utf8"
)

func TestParse(t *testing.T) {
	for frame, want := range map[string]Packet{
		`40`:              {Type: Connect, AckID: NoAck, Data: []byte{}},
		`42["a"]`:         {Type: Event, AckID: NoAck, Data: []byte(`["a"]`)},
		`430[1]`:          {Type: Ack, Data: []byte(`[1]`)},
		`452-/x,17["a"]`:  {Type: BinaryEvent, Attachments: 2, Namespace: "/x", AckID: 17, Data: []byte(`["a"]`)},
		`40/,{"token":1}`: {Type: Connect, AckID: NoAck, Data: []byte(`{"token":1}`)},
	} {
		if got, err := Parse([]byte(frame)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s is %+v, %v", frame, got, err)
		}
	}
	for _, frame := range []string{"", "4", "32", "47", "45[]", "45-[]", "451025-[]", "4299999999999999999999[]"} {
		if _, err := Parse([]byte(frame)); !errors.Is(err, ErrMalformed) {
			t.Errorf("%q: %v", frame, err)
		}
	}
}

func TestDepth(t *testing.T) {
	if err := Check([]byte(`[{"a":["[[["]}]`), 3); err != nil {
		t.Error(err)
	}
	if err := Check(bytes.Repeat([]byte("["), 1<<20), 3); !errors.Is(err, ErrTooDeep) {
		t.Error(err)
	}
}

func addSeeds(f *testing.F, seeds ...string) {
	random := rand.New(rand.NewPCG(3, 4))
	for _, seed := range seeds {
		f.Add([]byte(seed))
		for range 300 {
			other := seeds[random.IntN(len(seeds))]
			at, from := random.IntN(len(seed)), random.IntN(len(other))
			f.Add([]byte(seed[:at] + other[from:min(len(other), from+random.IntN(4))] + seed[min(len(seed), at+random.IntN(3)):]))
		}
	}
}

// rebuild decodes checked JSON with this package's functions.
func rebuild(value []byte) any {
	switch value = bytes.TrimSpace(value); value[0] {
	case '{':
		object := map[string]any{}
		for key, member := range Members(value) {
			object[string(key)] = rebuild(member)
		}
		return object
	case '[':
		array := []any{}
		for element := range Elements(value) {
			array = append(array, rebuild(element))
		}
		return array
	case '"':
		s, _ := String(value)
		return s
	case 't', 'f', 'n':
		return map[string]any{"true": true, "false": false}[string(value)]
	}
	return json.Number(value)
}

// FuzzJSON holds the scanner to encoding/json.
func FuzzJSON(f *testing.F) {
	addSeeds(f, ` {"a" : [1, -0.5e+3 ,true,null], "\u0062\\":{"":"\"}"} , "c":false } `, `"\ude00\ud83d\ude00\n\/é\ud83d"`, `[[],{},[0,10],"\\"]`, `-12.0E-1`)
	f.Fuzz(func(t *testing.T, data []byte) {
		err := Check(data, 100)
		if errors.Is(err, ErrTooDeep) {
			return
		}
		if valid := json.Valid(data) && utf8.Valid(data); valid != (err == nil) {
			t.Fatalf("%q: valid is %t, and Check says %v", data, valid, err)
		} else if !valid {
			return
		}
		var want any
		decoder := json.NewDecoder(bytes.NewReader(data))
		decoder.UseNumber()
		if err := decoder.Decode(&want); err != nil || !reflect.DeepEqual(rebuild(data), want) {
			t.Fatalf("%q is %#v, want %#v (%v)", data, rebuild(data), want, err)
		}
		if got, _ := String(AppendString(nil, string(data))); got != string(data) {
			t.Fatalf("%q comes back from a string as %q", data, got)
		}
	})
}

// FuzzPacket checks that an event that parses is written back as the same.
func FuzzPacket(f *testing.F) {
	addSeeds(f, `4212["NAME",{"a":1},2]`, `451-/ns,["a\n",{"_placeholder":true,"num":0}]`, `42[ "x" ]`,
		`42["C",{"transferId":"t","index":0,"total":1,"data":"\ud83dx"}]`)
	f.Fuzz(func(t *testing.T, frame []byte) {
		p, err := Parse(frame)
		if err != nil {
			return
		}
		name, arg, err := p.Event(10)
		if err != nil {
			return
		}
		if _, whole, _ := (&Joiner{MaxBytes: 100}).Add(arg); !utf8.Valid(whole) {
			t.Fatalf("%q joins to %q", frame, whole)
		}
		again, _ := Parse(AppendEvent(nil, p.AckID, name, arg))
		if name2, arg2, err := again.Event(10); err != nil || again.AckID != p.AckID || name2 != name || !bytes.Equal(arg2, arg) {
			t.Fatalf("%q comes back as %+v, %v", frame, again, err)
		}
	})
}

func TestSplitAndJoin(t *testing.T) {
	for text, want := range map[string]int{
		strings.Repeat("é", ChunkUnits): 1, strings.Repeat("\"", ChunkUnits+1): 2,
		"x" + strings.Repeat("😀", ChunkUnits): 3,
	} {
		parts := Split([]byte(text))
		j := Joiner{MaxBytes: len(text)}
		var whole []byte
		for i, part := range slices.Backward(parts) {
			if units := len(utf16.Encode([]rune(string(part)))); units > ChunkUnits || whole != nil {
				t.Fatalf("part %d has %d units, or comes after the end", i, units)
			}
			var err error
			if _, whole, err = j.Add(AppendChunk(nil, "t", "", i, len(parts), part)); err != nil {
				t.Fatal(err)
			}
		}
		if len(parts) != want || string(whole) != text || j.held != 0 {
			t.Errorf("%d parts, want %d; %d bytes joined of %d; %d held", len(parts), want, len(whole), len(text), j.held)
		}
	}
}

func TestJoinerBounds(t *testing.T) {
	j := Joiner{MaxBytes: 5}
	add := func(id string, index, total int, data string) string {
		_, whole, err := j.Add(AppendChunk(nil, id, "", index, total, []byte(data)))
		if errors.Is(err, ErrTooLarge) {
			return "refused"
		}
		return string(whole)
	}
	got := []string{add("a", 0, 3, "123"), add("a", 0, 3, "123"), add("a", 1, 3, "456"), add("a", 2, 3, "7"), add("b", 0, 1, "12345")}
	if want := []string{"", "", "refused", "", "12345"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	for i := range MaxTransfers + 1 {
		if got := add(fmt.Sprint(i), 0, 2, ""); (got == "refused") != (i == MaxTransfers) {
			t.Errorf("transfer %d: %q", i, got)
		}
	}
}

func TestLower(t *testing.T) {
	for text, want := range map[string]string{"A/É": "a/é", "İΣ": "i\u0307ς", "Σ": "σ", "ΑΣΑ": "ασα", "ΑΣ-Β": "ας-β", "ΑΣ.Β": "ασ.β"} {
		if got := Lower(text); got != want {
			t.Errorf("%s is %s, want %s", text, got, want)
		}
	}
}

func TestSignature(t *testing.T) {
	// As tyo-mq's JavaScript client signed it.
	s := Signed{
		Body:  []byte(`{"request_id":"authreq-myenm2m5-056e4f60085e","approved":false,"reason":"unknown \u003cdevice> & é"}`),
		Proof: Proof{Timestamp: 1798908396993, Nonce: "02c0e3e23cd8fb1e3d148ddd650b4335"},
	}
	if got := Signature("FAKE-admin-token", s.SignedText("AUTHORIZATION_DECIDE")); got != "b25162938d6f6c8abfb06a2a1aae0db2d9fc4e88ee7d7dac327b47c24d3d06c8" {
		t.Errorf("got %s", got)
	}
	got := appendCanonical(nil, []byte(`{"\uffff":[1.0, -0, 1e21, 1E-7], "😀":{"b":null,"a":"\u2028\u0001"}}`))
	if want := "{\"😀\":{\"a\":\"\u2028\\u0001\",\"b\":null},\"\uffff\":[1,0,1e+21,1e-7]}"; string(got) != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
