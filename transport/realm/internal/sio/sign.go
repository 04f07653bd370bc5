package sio

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"unicode/utf16"
)

// A Signed is the argument of a signed command.
type Signed struct {
	Body  json.RawMessage `json:"body"`
	Proof Proof           `json:"proof"`
}

// A Proof shows that a command's sender knows a secret.
type Proof struct {
	Timestamp int64  `json:"timestamp"` // Unix milliseconds
	Nonce     string `json:"nonce"`
	Signature string `json:"signature"`
}

// SignedText is what the signature of s, sent as event, covers. Its body must
// have passed Check, or be empty.
func (s Signed) SignedText(event string) []byte {
	text := fmt.Appendf(nil, "%s\n%d\n%s\n", event, s.Proof.Timestamp, s.Proof.Nonce)
	if !Truthy(s.Body) {
		return append(text, "{}"...)
	}
	return appendCanonical(text, s.Body)
}

// Signature signs text with secret.
func Signature(secret string, text []byte) string {
	mac := hmac.New(sha256.New, []byte(secret))
	mac.Write(text)
	return hex.EncodeToString(mac.Sum(nil))
}

// appendCanonical appends JavaScript's compact JSON with sorted keys.
func appendCanonical(dst, value []byte) []byte {
	switch value[0] {
	case '{':
		members := make(map[string][]byte)
		for key, member := range Members(value) {
			members[string(key)] = member
		}
		dst = append(dst, '{')
		for i, key := range slices.SortedFunc(maps.Keys(members), compareUTF16) {
			if i > 0 {
				dst = append(dst, ',')
			}
			dst = appendCanonical(append(AppendString(dst, key), ':'), members[key])
		}
		return append(dst, '}')
	case '[':
		dst = append(dst, '[')
		for i, element := range slices.Collect(Elements(value)) {
			if i > 0 {
				dst = append(dst, ',')
			}
			dst = appendCanonical(dst, element)
		}
		return append(dst, ']')
	case '"':
		return AppendString(dst, string(unquote(value)))
	case 't', 'f', 'n':
		return append(dst, value...)
	}
	number, _ := strconv.ParseFloat(string(value), 64) // out of range is infinite
	if number == 0 {
		return append(dst, '0')
	}
	text, err := json.Marshal(number) // which follows JavaScript's rules
	if err != nil {
		return append(dst, "null"...)
	}
	return append(dst, text...)
}

func compareUTF16(a, b string) int {
	return slices.Compare(utf16.Encode([]rune(a)), utf16.Encode([]rune(b)))
}
