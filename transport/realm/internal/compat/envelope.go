package compat

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"errors"
	"regexp"
	"strconv"
	"unicode/utf8"

	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// The server passes on only an envelope's event, message, from, to and enc. So
// Ferry's metadata travels as
//
//	"to": {"ferry": <the message's record, in base64>, "body": <a form>}
//
// and the form says how to get the body back.
const (
	formJSON   = "json"   // message is the body
	formCopy   = "copy"   // message has the body's value, and the record its bytes
	formText   = "text"   // message is the body as a string
	formBase64 = "base64" // message is the body in base64
)

// The headers that hold the JSON of a tyo-mq client's to and enc.
const (
	headerTo  = "tyo-to"
	headerEnc = "tyo-enc"
)

// encode returns the argument of m's PRODUCE. It is always guaranteed: only
// then is it safe whatever other clients' subscriptions ask for.
func encode(m *driver.Outbound, from string) []byte {
	dst := make([]byte, 0, len(m.Body)+overhead)
	dst = sio.AppendString(append(dst, `{"event":`...), m.Topic)
	dst = sio.AppendString(append(dst, `,"from":`...), cmp.Or(from, sio.Anonymous))
	dst = append(dst, `,"guaranteed":true`...)
	if m.TTL > 0 {
		dst = strconv.AppendFloat(append(dst, `,"ttl":`...), m.TTL.Seconds(), 'f', -1, 64)
	}
	dst, form := appendBody(append(dst, `,"message":`...), m.Body)
	metadata := *m
	if form != formCopy {
		metadata.Body = nil
	}
	dst = base64.StdEncoding.AppendEncode(append(dst, `,"to":{"ferry":"`...), record.Append(nil, &metadata, ""))
	return append(append(append(dst, `","body":"`...), form...), `"}}`...)
}

func appendBody(dst, body []byte) (_ []byte, form string) {
	switch fidelityOf(body) {
	case verbatim:
		return append(dst, body...), formJSON
	case respelled:
		return append(dst, body...), formCopy
	}
	if isText(body) {
		return sio.AppendString(dst, string(body)), formText
	}
	return append(base64.StdEncoding.AppendEncode(append(dst, '"'), body), '"'), formBase64
}

// isText reports whether body is UTF-8 that at most doubles as a JSON string.
func isText(body []byte) bool {
	for _, c := range body {
		if c < ' ' && c != '\n' && c != '\r' && c != '\t' {
			return false
		}
	}
	return utf8.Valid(body)
}

// An envelope is a delivery as the server sends it.
type envelope struct {
	event, from, contentType string
	id                       string // empty unless the server waits for an ACK
	attempt                  int
	message, to, enc         []byte // JSON, or nil
}

func parseEnvelope(arg []byte) (e envelope) {
	for key, value := range sio.Members(arg) {
		switch string(key) {
		case "event":
			e.event, _ = sio.String(value)
		case "from":
			e.from, _ = sio.String(value)
		case "content_type":
			e.contentType, _ = sio.String(value)
		case "msgId":
			e.id, _ = sio.String(value)
		case "delivery_attempt":
			e.attempt, _ = strconv.Atoi(string(value))
		case "message":
			e.message = value
		case "to":
			e.to = value
		case "enc":
			e.enc = value
		}
	}
	e.attempt = max(e.attempt, 1)
	return e
}

// decode fills in, which is zero. A message whose metadata is not Ferry's, or
// is damaged, is taken as a tyo-mq client's.
func (e *envelope) decode(attachments [][]byte, in *driver.Inbound) {
	if e.decodeFerry(in) != nil {
		*in = driver.Inbound{}
		e.decodeForeign(attachments, in)
	}
	// The record's word counts for nothing that the server or Ferry acts on.
	in.Topic, in.Queue, in.Exchange, in.RoutingKey, in.Call, in.Failure = e.event, "", "", "", false, nil
	if in.From, in.Attempt = e.from, e.attempt; e.from == sio.Anonymous {
		in.From = ""
	}
}

var errForeign = errors.New("not a message from Ferry")

func (e *envelope) decodeFerry(in *driver.Inbound) error {
	metadata, err := base64.StdEncoding.DecodeString(textOf(e.to, "ferry"))
	if err != nil || record.Decode(metadata, in) != nil {
		return errForeign
	}
	form := textOf(e.to, "body")
	switch form {
	case formCopy:
		return nil
	case formJSON:
		in.Body = bytes.Clone(e.message)
		return nil
	}
	switch text, isString := sio.String(e.message); {
	case isString && form == formText:
		in.Body = append(in.Body, text...)
	case isString && form == formBase64:
		in.Body, err = base64.StdEncoding.DecodeString(text)
	default:
		err = errForeign
	}
	return err
}

func (e *envelope) decodeForeign(attachments [][]byte, in *driver.Inbound) {
	contentType := "application/octet-stream"
	if num, ok := sio.Placeholder(e.message); ok && num < len(attachments) {
		in.Body = attachments[num]
	} else if data, ok := bufferIn(e.message); ok {
		in.Body = data
	} else if e.message != nil {
		in.Body, contentType = withBuffers(e.message, attachments), "application/json"
	}
	in.ID, in.ContentType = e.id, cmp.Or(e.contentType, contentType)
	for name, value := range map[string][]byte{headerTo: e.to, headerEnc: e.enc} {
		if value == nil {
			continue
		}
		if in.Headers == nil {
			in.Headers = map[string]string{}
		}
		in.Headers[name] = string(withBuffers(value, attachments))
	}
}

// bufferStart begins the JSON of a Node.js Buffer, which is how binary data
// arrives once the server has chunked it.
const bufferStart = `{"type":"Buffer","data":[`

func bufferIn(value []byte) (data []byte, ok bool) {
	if !bytes.HasPrefix(value, []byte(bufferStart)) {
		return nil, false
	}
	array := memberOf(value, "data")
	if len(bufferStart)+len(array) != len(value) { // it has other members
		return nil, false
	}
	for element := range sio.Elements(array) {
		n, err := strconv.ParseUint(string(element), 10, 8)
		if err != nil {
			return nil, false
		}
		data = append(data, byte(n))
	}
	return data, true
}

var placeholders = regexp.MustCompile(`\{"_placeholder":true,"num":\d+\}`)

// withBuffers copies JSON, with each attachment in its place as a Buffer's
// JSON: a handler then sees one form, whatever the size.
func withBuffers(value []byte, attachments [][]byte) []byte {
	if len(attachments) == 0 {
		return bytes.Clone(value)
	}
	used := make([]bool, len(attachments))
	return placeholders.ReplaceAllFunc(value, func(placeholder []byte) []byte {
		num, ok := sio.Placeholder(placeholder)
		if !ok || num >= len(attachments) || used[num] {
			return placeholder
		}
		used[num] = true
		buffer := []byte(bufferStart)
		for _, b := range attachments[num] {
			buffer = append(strconv.AppendUint(buffer, uint64(b), 10), ',')
		}
		return append(bytes.TrimSuffix(buffer, []byte(",")), "]}"...)
	})
}
