package server

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/base64"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// What a tyo-mq message has beyond a Ferry message travels in reserved headers.
// A client of the extension could forge them, so they are checked when read.
const (
	marksHeader  = driver.HeaderPrefix + "tyo"        // the marks below
	toHeader     = driver.HeaderPrefix + "tyo-to"     // JSON
	encHeader    = driver.HeaderPrefix + "tyo-enc"    // JSON
	binaryHeader = driver.HeaderPrefix + "tyo-binary" // the offsets of the body's strings that were attachments

	markGuaranteed = "g"
	markBroadcast  = "b"
	markLiveOnly   = "0" // its ttl is 0
	markHeaders    = "h" // it has one of the other three headers
)

const (
	jsonType   = "application/json"
	binaryType = "application/octet-stream"

	maxPassedSize   = 48 << 10 // of "to" and "enc" together
	maxEnvelopeSize = 64 << 10 // all of a PRODUCE but its message

	// maxAttachments is the most that socket.io-client decodes. With more, a
	// message would cost each of its consumers the connection.
	maxAttachments = 10
)

func newRecord(m *driver.Outbound, from, marks string) record.Record {
	if marks != "" {
		setHeader(&m.Message, marksHeader, marks)
	}
	return record.New(m, from)
}

func setHeader(m *messaging.Message, name, value string) {
	if m.Headers == nil {
		m.Headers = make(map[string]string)
	}
	m.Headers[name] = value
}

func marksOf(rec record.Record) string {
	marks, _ := rec.Header(marksHeader)
	return marks
}

// setBody gives m a production's message. JSON is the body as it was written.
// A message that is one attachment is those bytes, and attachments within JSON
// become base64 strings, which is how encoding/json reads a []byte.
func setBody(m *messaging.Message, p production, attachments [][]byte, limit int) (marks string, err error) {
	if m.Body = p.message; p.message != nil {
		m.ContentType = jsonType
	}
	if sio.Truthy(p.to) {
		setHeader(m, toHeader, string(p.to))
	}
	if sio.Truthy(p.enc) {
		setHeader(m, encHeader, string(p.enc))
	}
	if m.Headers != nil && len(p.to)+len(p.enc) > maxPassedSize {
		return "", refuse(http.StatusBadRequest, "to and enc may have %d bytes together", maxPassedSize)
	}
	if len(attachments) > 0 {
		if err := attach(m, p, attachments); err != nil {
			return "", err
		}
	}
	if len(m.Body) > limit {
		return "", errTooBig
	}
	if m.Headers != nil {
		marks = markHeaders
	}
	return marks, nil
}

var errBadPlaceholder = refuse(http.StatusBadRequest, "Attachments must be in the message, each with one placeholder")

func attach(m *messaging.Message, p production, attachments [][]byte) error {
	in := inliner{attachments: attachments}
	if num, ok := sio.Placeholder(p.message); ok && num == 0 && len(attachments) == 1 {
		m.Body, m.ContentType = attachments[0], binaryType
		in.used = 1
	} else if p.message != nil {
		m.Body = in.append(nil, p.message)
		setHeader(m, binaryHeader, strings.Join(in.offsets, ","))
	}
	inMessage := in.used
	in.append(in.append(nil, p.to), p.enc)
	if in.failed || inMessage != len(attachments) || in.used != inMessage {
		return errBadPlaceholder
	}
	return nil
}

// An inliner rewrites JSON with each placeholder as its attachment in base64.
type inliner struct {
	attachments [][]byte
	taken       [maxAttachments]bool
	used        int
	offsets     []string
	failed      bool
}

func (in *inliner) append(dst, value []byte) []byte {
	if len(value) == 0 || value[0] != '{' && value[0] != '[' {
		return append(dst, value...)
	}
	if num, ok := sio.Placeholder(value); ok && num < len(in.attachments) && !in.taken[num] {
		in.taken[num], in.offsets = true, append(in.offsets, strconv.Itoa(len(dst)))
		in.used++
		return append(base64.StdEncoding.AppendEncode(append(dst, '"'), in.attachments[num]), '"')
	}
	dst = append(dst, value[0])
	for key, member := range sio.Members(value) {
		in.failed = in.failed || string(key) == "_placeholder" // it would break a consumer's decoder
		dst = append(in.append(append(sio.AppendString(dst, string(key)), ':'), member), ',')
	}
	for element := range sio.Elements(value) {
		dst = append(in.append(dst, element), ',')
	}
	return append(bytes.TrimSuffix(dst, []byte{','}), value[len(value)-1])
}

// A message is a record on its way to tyo-mq clients, who share it.
type message struct {
	record.Record
	isJSON atomic.Bool // its body has passed the check
}

// isStale reports a message that has expired on its way.
func (m *message) isStale() bool {
	expires := m.Expires()
	return expires != 0 && expires <= time.Now().UnixNano() && !strings.Contains(marksOf(m.Record), markLiveOnly)
}

func producerOf(route record.Route) string { return cmp.Or(route.From, sio.Anonymous) }

// tracking is what a delivery that must be acknowledged says about itself.
type tracking struct {
	id      string
	attempt int
}

// addMessage adds the frames that deliver m as an event.
func (b *batch) addMessage(event string, m *message, t tracking, whole bool, maxDepth int) {
	start := len(b.data)
	b.data = sio.AppendEventStart(b.data, sio.NoAck, 0, event)
	envelopeStart := len(b.data)
	var attachments [][]byte
	b.data, attachments = m.appendEnvelope(b.data, t, maxDepth, true)
	envelope := b.data[envelopeStart:]
	if attachments != nil {
		envelope = bytes.Clone(envelope)
		b.data = append(sio.AppendEventStart(b.data[:start], sio.NoAck, len(attachments), event), envelope...)
	} else if !whole && len(envelope) > sio.ChunkUnits {
		if parts := sio.Split(bytes.Clone(envelope)); len(parts) > 1 {
			b.data = b.data[:start]
			b.addChunks(event, parts)
			return
		}
	}
	b.add([]byte{']'}, false)
	for _, attachment := range attachments {
		b.add(attachment, true)
	}
}

func (b *batch) addChunks(event string, parts [][]byte) {
	id := rand.Text()
	for i, part := range parts {
		b.data = sio.AppendChunk(sio.AppendEventStart(b.data, sio.NoAck, 0, "CONSUME_CHUNK"), id, event, i, len(parts), part)
		b.add([]byte{']'}, false)
	}
}

// appendEnvelope appends what a consumer receives. Unless it may have
// attachments, bytes are in base64.
func (m *message) appendEnvelope(dst []byte, t tracking, maxDepth int, mayAttach bool) (_ []byte, attachments [][]byte) {
	route, hasHeaders := m.Route(), strings.Contains(marksOf(m.Record), markHeaders)
	dst = sio.AppendString(append(dst, `{"event":`...), route.Address)
	if contentType := m.ContentType(); m.Body() != "" || contentType == binaryType {
		dst = append(dst, `,"message":`...)
		start := len(dst)
		if dst, attachments = m.appendBody(dst, contentType, maxDepth, mayAttach); hasHeaders && attachments == nil && mayAttach {
			dst, attachments = m.detach(dst, start, maxDepth)
		}
	}
	dst = sio.AppendString(append(dst, `,"from":`...), producerOf(route))
	if hasHeaders {
		dst = m.appendPassed(m.appendPassed(dst, `,"to":`, toHeader, maxDepth), `,"enc":`, encHeader, maxDepth)
	}
	if t.id != "" {
		dst = sio.AppendString(append(dst, `,"msgId":`...), t.id)
		dst = sio.AppendString(append(dst, `,"msg_id":`...), t.id)
		dst = strconv.AppendInt(append(dst, `,"delivery_attempt":`...), int64(t.attempt), 10)
	}
	return append(dst, '}'), attachments
}

// appendBody appends the body as a JSON value if it is one, else as a string if
// it is text, else as an attachment. A content type can rule out the first two.
func (m *message) appendBody(dst []byte, contentType string, maxDepth int, mayAttach bool) (_ []byte, attachments [][]byte) {
	body, start := m.Body(), len(dst)
	if contentType != binaryType && !strings.HasPrefix(contentType, "text/") {
		dst = append(dst, body...)
		if m.isJSON.Load() || sio.Check(dst[start:], maxDepth) == nil {
			m.isJSON.Store(true)
			return dst, nil
		}
		dst = dst[:start]
	}
	switch {
	case contentType != binaryType && utf8.ValidString(body):
		return sio.AppendString(dst, body), nil
	case !mayAttach:
		return append(base64.StdEncoding.AppendEncode(append(dst, '"'), []byte(body)), '"'), nil
	}
	return sio.AppendPlaceholder(dst, 0), [][]byte{[]byte(body)}
}

// detach undoes an inliner on the JSON at dst[start:]. If the header that
// guides it is wrong, it changes nothing.
func (m *message) detach(dst []byte, start, maxDepth int) (_ []byte, attachments [][]byte) {
	offsets, _ := m.Header(binaryHeader)
	if offsets == "" || strings.Count(offsets, ",") >= maxAttachments {
		return dst, nil
	}
	var rewritten []byte
	body, done := dst[start:], 0
	for field := range strings.SplitSeq(offsets, ",") {
		at, err := strconv.Atoi(field)
		if err != nil || at < done || at >= len(body) || body[at] != '"' {
			return dst, nil
		}
		encoded, _, closed := bytes.Cut(body[at+1:], []byte{'"'})
		attachment, err := base64.StdEncoding.AppendDecode(nil, encoded)
		if err != nil || !closed {
			return dst, nil
		}
		rewritten = sio.AppendPlaceholder(append(rewritten, body[done:at]...), len(attachments))
		attachments, done = append(attachments, attachment), at+len(encoded)+2
	}
	if rewritten = append(rewritten, body[done:]...); sio.Check(rewritten, maxDepth+1) != nil {
		return dst, nil
	}
	return append(dst[:start], rewritten...), attachments
}

func (m *message) appendPassed(dst []byte, key, header string, maxDepth int) []byte {
	if value, ok := m.Header(header); ok && sio.Check([]byte(value), maxDepth) == nil {
		return append(append(dst, key...), value...)
	}
	return dst
}
