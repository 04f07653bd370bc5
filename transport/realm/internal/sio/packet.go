// Package sio reads and writes what tyo-mq's clients and servers exchange:
// Engine.IO v4 and Socket.IO v5 packets, chunks, subscription keys and the
// proofs of signed commands. It does no I/O and needs only the standard
// library.
package sio

import (
	"bytes"
	"errors"
	"fmt"
	"strconv"
)

// Path is where a server takes Engine.IO requests.
const Path = "/socket.io/"

// The Engine.IO packet types, each the first byte of a text frame.
const (
	Open    = '0'
	Close   = '1'
	Ping    = '2'
	Pong    = '3'
	Message = '4' // a Socket.IO packet follows
	Upgrade = '5'
	Noop    = '6'
)

// Separator divides the packets of a polling request or response.
const Separator = 0x1e

// A Handshake is the JSON of an Open packet.
type Handshake struct {
	SID          string   `json:"sid"`
	Upgrades     []string `json:"upgrades"`
	PingInterval int64    `json:"pingInterval"` // milliseconds
	PingTimeout  int64    `json:"pingTimeout"`  // milliseconds
	MaxPayload   int64    `json:"maxPayload"`   // bytes
}

// A Type is the kind of a Socket.IO packet.
type Type byte

// The Socket.IO packet types.
const (
	Connect      Type = '0'
	Disconnect   Type = '1'
	Event        Type = '2'
	Ack          Type = '3'
	ConnectError Type = '4'
	BinaryEvent  Type = '5'
	BinaryAck    Type = '6'
)

// NoAck is the AckID of a packet that asks for no answer.
const NoAck = -1

// MaxAttachments bounds the binary frames of one packet.
const MaxAttachments = 1024

// ErrMalformed reports a frame that breaks the protocol.
var ErrMalformed = errors.New("malformed packet")

// A Packet is one Socket.IO packet.
type Packet struct {
	Type        Type
	Namespace   string // empty for "/"
	AckID       int64
	Attachments int    // how many binary frames follow
	Data        []byte // JSON, not yet checked; part of the frame
}

// Parse reads a text frame that begins with Message.
func Parse(frame []byte) (Packet, error) {
	if len(frame) < 2 || frame[0] != Message || Type(frame[1]) < Connect || Type(frame[1]) > BinaryAck {
		return Packet{}, fmt.Errorf("%w: unknown type", ErrMalformed)
	}
	p := Packet{Type: Type(frame[1]), AckID: NoAck}
	rest := frame[2:]
	if p.Type == BinaryEvent || p.Type == BinaryAck {
		count, after, ok := cutNumber(rest)
		if !ok || count < 0 || count > MaxAttachments || len(after) == 0 || after[0] != '-' {
			return Packet{}, fmt.Errorf("%w: the attachment count must be 0 to %d", ErrMalformed, MaxAttachments)
		}
		p.Attachments, rest = int(count), after[1:]
	}
	if len(rest) > 0 && rest[0] == '/' {
		var namespace []byte
		if namespace, rest, _ = bytes.Cut(rest, []byte{','}); len(namespace) > 1 {
			p.Namespace = string(namespace)
		}
	}
	var ok bool
	if p.AckID, p.Data, ok = cutNumber(rest); !ok {
		return Packet{}, fmt.Errorf("%w: the ack id is too long", ErrMalformed)
	}
	return p, nil
}

// cutNumber reads the digits that b begins with; n is NoAck if there are none.
func cutNumber(b []byte) (n int64, rest []byte, ok bool) {
	const maxDigits = 16 // of JavaScript's largest exact integer
	end := skipDigits(b, 0)
	if end == 0 || end > maxDigits {
		return NoAck, b, end == 0
	}
	for _, digit := range b[:end] {
		n = n*10 + int64(digit-'0')
	}
	return n, b[end:], true
}

// Event checks an event's JSON, as Check does, and returns its name and its
// first argument, which is nil if it has none and may nest maxDepth deep.
func (p Packet) Event(maxDepth int) (name string, arg []byte, err error) {
	first, arg, err := p.elements(maxDepth)
	if err != nil {
		return "", nil, err
	}
	name, ok := String(first)
	if !ok {
		return "", nil, fmt.Errorf("%w: an event must begin with its name", ErrMalformed)
	}
	return name, arg, nil
}

// Reply checks an Ack's JSON and returns its first value, or nil.
func (p Packet) Reply(maxDepth int) ([]byte, error) {
	first, _, err := p.elements(maxDepth)
	return first, err
}

func (p Packet) elements(maxDepth int) (first, second []byte, err error) {
	if err := Check(p.Data, maxDepth+1); err != nil {
		return nil, nil, err
	}
	for value := range Elements(p.Data) {
		if first != nil {
			return first, value, nil
		}
		first = value
	}
	return first, nil, nil
}

// AppendEvent appends the frame of an event. arg is JSON, or nil for none.
func AppendEvent(dst []byte, ackID int64, name string, arg []byte) []byte {
	dst = AppendEventStart(dst, ackID, 0, name)
	if arg == nil {
		dst = dst[:len(dst)-1]
	}
	return append(append(dst, arg...), ']')
}

// AppendEventStart appends an event's frame up to its argument. The caller
// appends that and a closing ']', then sends the attachments.
func AppendEventStart(dst []byte, ackID int64, attachments int, name string) []byte {
	if attachments == 0 {
		dst = append(dst, Message, byte(Event))
	} else {
		dst = append(strconv.AppendInt(append(dst, Message, byte(BinaryEvent)), int64(attachments), 10), '-')
	}
	if ackID != NoAck {
		dst = strconv.AppendInt(dst, ackID, 10)
	}
	return append(AppendString(append(dst, '['), name), ',')
}

// AppendAck appends the frame that answers ackID with reply, which is JSON.
func AppendAck(dst []byte, ackID int64, reply []byte) []byte {
	dst = strconv.AppendInt(append(dst, Message, byte(Ack)), ackID, 10)
	return append(append(append(dst, '['), reply...), ']')
}

// AppendPlaceholder appends the JSON that stands for attachment num.
func AppendPlaceholder(dst []byte, num int) []byte {
	return append(strconv.AppendInt(append(dst, `{"_placeholder":true,"num":`...), int64(num), 10), '}')
}

// Placeholder reports which attachment a checked value stands for, if any.
func Placeholder(value []byte) (num int, ok bool) {
	num = -1
	for key, field := range Members(value) {
		switch string(key) {
		case "_placeholder":
			ok = string(field) == "true"
		case "num":
			if n, err := strconv.Atoi(string(field)); err == nil {
				num = n
			}
		default:
			return 0, false
		}
	}
	return num, ok && num >= 0
}
