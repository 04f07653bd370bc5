// Package record is the binary form of a message with its Envelope and its
// publisher's name. The engine queues it, the store writes it and the realm
// extension sends it, so a broker never encodes a message again.
//
// Numbers of fixed width are little-endian, and a text is its length as a
// uvarint followed by its bytes:
//
//	flags     1 byte: the address form (0 topic, 1 queue, 2 exchange), +4 Call, +8 Transient
//	body      4 bytes: the offset of the body
//	expires   8 bytes: Unix nanoseconds, or 0 for never
//	address, routing key, from, ID   4 texts
//	present   uvarint: a bit for each field below that follows, from bit 0
//	Key, ContentType, CorrelationID, ReplyTo, ContentEncoding, Type, AppID, UserID   texts
//	TTL       uvarint: nanoseconds
//	Timestamp uvarint: Unix seconds, in two's complement
//	Priority  uvarint
//	Failure   2 texts: code and message
//	Headers   uvarint count, then a name and a value, as texts, for each
//	the body, to the end
//
// Message.Native is not carried.
package record

import (
	"encoding/binary"
	"strings"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// A Record is one encoded message, made by New or checked by Parse. Its
// accessors return substrings and allocate nothing.
type Record string

// A Form says which address a message has.
type Form uint8

// The forms of address.
const (
	ToTopic Form = iota
	ToQueue
	ToExchange
)

// MaxSize bounds the length of a valid Record.
const MaxSize = messaging.MaxBodySize + maxHeadSize

const (
	formMask      = 3
	flagCall      = 4
	flagTransient = 8
	knownFlags    = formMask | flagCall | flagTransient

	bodyOffsetAt = 1
	expiresAt    = 5
	fixedSize    = 13

	maxHeadSize = messaging.MaxHeadersSize + 8*messaging.MaxHeaders + 2*driver.MaxReasonSize + 8<<10
)

// The bits of the "present" field that follow those of the optional texts.
const (
	hasTTL = 1 << (optionalTextCount + iota)
	hasTimestamp
	hasPriority
	hasFailure
	hasHeaders
	knownFields = hasHeaders<<1 - 1
)

const optionalTextCount = 8

func optionalTexts(m *messaging.Message) [optionalTextCount]*string {
	return [...]*string{&m.Key, &m.ContentType, &m.CorrelationID, &m.ReplyTo, &m.ContentEncoding, &m.Type, &m.AppID, &m.UserID}
}

// A Route is what a broker needs to find a message's queues.
type Route struct {
	Form       Form
	Address    string // the topic, queue or exchange
	RoutingKey string
	From       string
}

// Route returns the message's address and publisher.
func (r Record) Route() Route {
	c := r.cursor()
	return c.route(r[0])
}

// ID returns the message's ID.
func (r Record) ID() string {
	c := r.cursor()
	c.route(r[0])
	return c.name()
}

// ContentType returns Message.ContentType.
func (r Record) ContentType() string {
	var in driver.Inbound
	c := r.cursor()
	c.properties(r, &in)
	return in.ContentType
}

// Expires returns when the message is discarded, in Unix nanoseconds, or 0.
func (r Record) Expires() int64 {
	return int64(binary.LittleEndian.Uint64([]byte(r[expiresAt:fixedSize])))
}

// Transient returns Message.Transient.
func (r Record) Transient() bool { return r[0]&flagTransient != 0 }

// Body returns the message's body.
func (r Record) Body() string { return string(r[r.bodyOffset():]) }

// Header returns one header. Unlike Decode it sees the reserved ones, where a
// broker may keep details of its own.
func (r Record) Header(name string) (value string, ok bool) {
	var in driver.Inbound
	c := r.cursor()
	for range c.properties(r, &in) {
		if n, v := c.header(); n == name {
			return v, true
		}
	}
	return "", false
}

// WithoutExpiry returns the message with no Expires and no TTL.
func (r Record) WithoutExpiry() Record {
	if r.Expires() == 0 {
		return r
	}
	return r.Edit(func(m *driver.Outbound) { m.Envelope, m.TTL = driver.Envelope{Call: m.Call, Failure: m.Failure}, 0 })
}

// Edit returns the message as change leaves it. Reserved headers are included.
func (r Record) Edit(change func(*driver.Outbound)) Record {
	var in driver.Inbound
	_ = decodeHead(r[:r.bodyOffset()], &in, allHeaders) // r is valid
	m := driver.Outbound{Message: in.Message, Envelope: in.Envelope}
	m.Body = []byte(r.Body())
	change(&m)
	return New(&m, in.From)
}

// sharedSize is the largest Record that a decoded string may keep alive.
const sharedSize = 512

// Decode fills in's Message, Envelope and From, which are zero. The caller
// owns the body and the headers, from which reserved ones are left out.
func (r Record) Decode(in *driver.Inbound) {
	head := r[:r.bodyOffset()]
	if len(r) > sharedSize {
		head = Record(strings.Clone(string(head)))
	}
	_ = decodeHead(head, in, publicHeaders) // r is valid
	if body := r.Body(); body != "" {
		in.Body = []byte(body)
	}
}

func (r Record) bodyOffset() int {
	return int(binary.LittleEndian.Uint32([]byte(r[bodyOffsetAt:expiresAt])))
}
