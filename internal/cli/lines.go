package cli

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/ferrymq/ferry/messaging"
)

const (
	maxBatchLines = 1000
	maxBatchBytes = 4 << 20               // a batch ends with the line that passes it
	maxReadAhead  = messaging.MaxBodySize // bytes of lines that wait for a batch
)

// interruptGrace is how long the end of the input waits for an interrupt. Ctrl-C
// also ends the program that feeds the command, perhaps in the middle of a
// message, and the end of its output may be noticed before the signal is.
const interruptGrace = 50 * time.Millisecond

// interruptible returns a reader of r that fails once ctx ends. Nothing can
// stop a blocked read of standard input, so that one is left to return when it
// will.
func interruptible(ctx context.Context, r io.Reader) io.ReadCloser {
	reader, writer := io.Pipe()
	stop := context.AfterFunc(ctx, func() { writer.CloseWithError(ctx.Err()) })
	go func() {
		defer stop()
		_, err := io.Copy(writer, r)
		if err == nil && !isRegularFile(r) {
			select {
			case <-ctx.Done():
			case <-time.After(interruptGrace):
			}
			err = ctx.Err()
		}
		writer.CloseWithError(err)
	}()
	return reader
}

// A line is a message's body and its place in the input.
type line struct {
	number int
	body   []byte
}

// A lineReader reads ahead while a batch is being published, so that batches
// grow with the speed of the input and no line waits for another.
type lineReader struct {
	lines  chan line
	budget *semaphore.Weighted
	stop   func()

	// These are set once lines is closed.
	count, empty int
	err          error // why line count+1 was not read; nil at the end of the input
}

// readLines reads r until its end or that of ctx. The caller calls stop.
func readLines(ctx context.Context, r io.Reader) *lineReader {
	input := interruptible(ctx, r)
	lr := &lineReader{lines: make(chan line, maxBatchLines), budget: semaphore.NewWeighted(maxReadAhead)}
	lr.stop = func() {
		_ = input.Close()
		for len(lr.next(maxBatchLines)) > 0 { // it frees the goroutine, and waits for it
		}
	}
	go func() {
		defer close(lr.lines)
		if err := lr.read(input); !errors.Is(err, io.EOF) {
			lr.err = err
		}
	}()
	return lr
}

func (lr *lineReader) read(input io.Reader) error {
	text := bufio.NewReader(input)
	first, err := text.Peek(1)
	if err != nil {
		return err
	}
	// The decoder waits for three bytes, which a first line may not have.
	if first[0] >= 0xEF {
		text = bufio.NewReader(transform.NewReader(text, unicode.BOMOverride(transform.Nop)))
	}
	for {
		body, err := readLine(text)
		if err != nil {
			return err
		}
		if lr.count++; len(bytes.Trim(body, " \t")) == 0 {
			lr.empty++
			continue
		}
		_ = lr.budget.Acquire(context.Background(), int64(len(body))) // it fails only with its context
		lr.lines <- line{lr.count, body}
	}
}

// readLine returns a line without its ending. Only the end of the input
// completes a line that has none: one cut short by an error is not returned.
func readLine(r *bufio.Reader) ([]byte, error) {
	var body []byte
	err := bufio.ErrBufferFull
	for errors.Is(err, bufio.ErrBufferFull) && len(body) <= messaging.MaxBodySize+len("\r\n") {
		var part []byte
		part, err = r.ReadSlice('\n')
		body = append(body, part...)
	}
	if errors.Is(err, io.EOF) && len(body) > 0 {
		err = nil
	}
	if body = bytes.TrimSuffix(bytes.TrimSuffix(body, []byte("\n")), []byte("\r")); len(body) > messaging.MaxBodySize {
		return nil, errTooLarge
	}
	return body, err
}

// next waits for a line, and returns it with those that are ready behind it.
// It returns none once there are no more.
func (lr *lineReader) next(limit int) []line {
	var batch []line
	size := 0
	for l := range lr.lines {
		batch = append(batch, l)
		if size += len(l.body); len(batch) == limit || size >= maxBatchBytes || len(lr.lines) == 0 {
			break
		}
	}
	lr.budget.Release(int64(size))
	return batch
}
